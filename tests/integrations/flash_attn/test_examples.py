import re
from pathlib import Path


def test_the_examples_of_the_coming_from_page_run(no_interpreter):
    page = (Path(__file__).parents[3] / "docs" / "coming-from.md").read_text(encoding="utf-8")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert {"flash_attn_func", "from_page_indices", "scaled_dot_product_attention"} <= names.keys()
