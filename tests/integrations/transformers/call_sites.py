"""Follows keywords through the source of transformers' models, to find those that reach the attention function."""

import ast
from collections import defaultdict
from pathlib import Path

import transformers

MODELS = Path(transformers.__file__).parent / "models"
ATTEND = "attention_interface"
# A model of any other family, such as a language model inside a multimodal one, takes these and hands on the rest.
INNER, INNER_TAKES = "AutoModel", {"input_ids", "inputs_embeds", "attention_mask", "pixel_values"}
INNER_TAKES |= {"inference_session", "frame_idx", "reverse", "run_mem_encoder"}  # SAM 3's tracker


def sources():
    for path in sorted(MODELS.glob("*/modeling_*.py")):
        source = path.read_text()
        if ATTEND in source or f"{INNER}.from_config" in source or f"{INNER}ForCausalLM.from_config" in source:
            yield path.parent.name, source


def keywords_at_attention(source):
    """Those written in the call, those stored into `kwargs`, and those that no method on the way takes out."""
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    methods = {(owner.name, node.name): node for owner in classes for node in owner.body if hasattr(node, "args")}
    parts = {owner.name: _parts(methods.get((owner.name, "__init__"), ast.Pass())) for owner in classes}
    loose, calls = defaultdict(set), []
    for (owner, name), method in methods.items():
        if name == "__init__":
            continue
        nodes, rest = list(ast.walk(method)), method.args.kwarg and method.args.kwarg.arg
        stored = _stored(nodes)
        loose[owner, name] |= stored[rest]
        for call in (node for node in nodes if isinstance(node, ast.Call) and node.keywords):
            spread = {getattr(keyword.value, "id", "") for keyword in call.keywords if not keyword.arg}
            written = _keys(call.keywords).union(*(stored[other] for other in spread))
            for callee in _callees(call.func, owner, nodes, methods, parts[owner]):
                calls.append(((owner, name) if rest in spread else None, written - {None}, callee))

    takes = {key: {each.arg for each in (*node.args.args, *node.args.kwonlyargs)} for key, node in methods.items()}
    takes |= {ATTEND: set(), INNER: INNER_TAKES}
    count = None
    while count != (count := sum(map(len, loose.values()))):
        for caller, written, callee in calls:
            loose[callee] |= (written | loose[caller]) - takes[callee]
    return loose[ATTEND] | loose[INNER]


def _parts(constructor):
    """For each attribute, the names in the statements that build it."""
    parts = defaultdict(set)
    for node in ast.walk(constructor):
        match node:
            case ast.Assign([ast.Attribute(_, name)], value):
                parts[name] |= _names(value)
            case ast.Call(ast.Attribute(ast.Attribute(_, name), "append"), [value]):
                parts[name] |= _names(value)
    return parts


def _stored(nodes):
    """For each local dictionary, the keys that the method puts into it."""
    keys = defaultdict(set)
    for node in nodes:
        match node:
            case ast.Subscript(ast.Name(name), ast.Constant(key), ast.Store()) | ast.Call(
                ast.Attribute(ast.Name(name), "setdefault"), [ast.Constant(key), *_]
            ):
                keys[name].add(key)
            case (
                ast.Call(ast.Attribute(ast.Name(name), "update"), [ast.Dict(entries)])
                | ast.Call(ast.Attribute(ast.Name(name), "update"), [], entries)
                | ast.Assign([ast.Name(name)], ast.Dict(entries) | ast.Call(ast.Name("dict"), _, entries))
            ):
                keys[name] |= _keys(entries)
    return keys


def _keys(entries):
    keywords = {entry.arg for entry in entries if isinstance(entry, ast.keyword)}
    return keywords | {entry.value for entry in entries if isinstance(entry, ast.Constant)}


def _callees(function, owner, nodes, methods, parts):
    """What `function` may be: a method of `owner`, of one of its parts, or of the layers that a loop runs over."""
    method = "forward"
    match function:
        case ast.Name(name) if name == ATTEND:
            return [ATTEND]
        case ast.Attribute(ast.Name("self"), name) if (owner, name) in methods:
            return [(owner, name)]
        case ast.Attribute(ast.Name("self"), name) | ast.Subscript(ast.Attribute(_, name)):
            holders = {name}
        case ast.Attribute(ast.Attribute(ast.Name("self"), name), method):
            holders = {name}
        case ast.Name(name):
            loops = (node for node in nodes if isinstance(node, ast.For) and name in _names(node.target))
            holders = set().union(*(_names(loop.iter) for loop in loops))
        case _:
            return []
    built = set().union(*(parts[holder] for holder in holders))
    if method == "forward" and any(name.startswith(INNER) for name in built):
        return [INNER]
    return [(name, method) for name in built if (name, method) in methods]


def _names(node):
    return {getattr(each, "id", getattr(each, "attr", "")) for each in ast.walk(node)}
