"""A small Qwen3-VL with seeded weights, its processor, and images of noise."""

import torch

from .conftest import VOCABULARY

SPECIAL = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
IMAGE = "".join(SPECIAL[:3])
DEPTH, HEADS, HEAD_DIM, PATCH = 2, 8, 72, 16
PIXELS = {"shortest_edge": 64 * 64, "longest_edge": 1024 * 1024}


class SeededVisionModel:
    """Its weights are scaled so that the encoder's attention is sharp, and decides the output."""

    def __init__(self, folder, dtype):
        import transformers
        from tokenizers import Tokenizer, models, pre_tokenizers

        self.folder, first = folder, VOCABULARY - len(SPECIAL)
        words = [*(f"t{token}" for token in range(first)), *SPECIAL]
        backend = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="t0"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        backend.add_special_tokens(list(SPECIAL))
        self.processor = transformers.Qwen3VLProcessor(
            image_processor=transformers.Qwen2VLImageProcessor(patch_size=PATCH, size=PIXELS),
            tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=backend),
            video_processor=transformers.Qwen3VLVideoProcessor(patch_size=PATCH, size=PIXELS),
        )
        self.processor.save_pretrained(folder)

        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
        text = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 512}
        text |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128, "rope_parameters": rope}
        vision = {"depth": DEPTH, "num_heads": HEADS, "hidden_size": HEADS * HEAD_DIM, "intermediate_size": 512}
        vision |= {"patch_size": PATCH, "out_hidden_size": 512, "deepstack_visual_indexes": [0]}
        names = "vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"
        tokens = {name: first + place for place, name in enumerate(names)}
        config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **tokens)
        kind, generator = transformers.Qwen3VLForConditionalGeneration, torch.Generator().manual_seed(0)
        model = kind(config).requires_grad_(False)
        for name, weight in model.named_parameters():
            if weight.ndim >= 2:
                gain = 1.5 if "qkv" in name else 1.0
                weight.normal_(
                    std=1 if "embed_tokens" in name else gain * weight[0].numel() ** -0.5, generator=generator
                )
        model.to(dtype).save_pretrained(folder)
        self.model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    def make_prompts(self, *sizes):
        """A prompt for each list of heights and widths: its text, and its images' files."""
        from PIL import Image

        generator, prompts = torch.Generator().manual_seed(0), []
        for number, images in enumerate(sizes):
            files = [self.folder / f"{number}-{place}.png" for place in range(len(images))]
            for file, size in zip(files, images, strict=True):
                Image.fromarray(torch.randint(256, (*size, 3), generator=generator).byte().numpy()).save(file)
            words = " ".join(f"t{token}" for token in torch.randint(100, (16,), generator=generator).tolist())
            prompts.append((f"t{number} {IMAGE * len(files)} {words}", files))
        return prompts

    @torch.no_grad()
    def score(self, prompt):
        """Its tokens, their log-probabilities from eager attention in float32, and the FLOPs of the encoder's."""
        from PIL import Image

        text, files = prompt
        inputs = self.processor(text=text, images=[*map(Image.open, files)], return_tensors="pt").to(self.model.device)
        tokens, logits = inputs["input_ids"][0], self.model(**inputs).logits[0, :-1]
        flops = 4 * DEPTH * HEADS * HEAD_DIM * int(inputs["image_grid_thw"].prod(1).square().sum())
        return tokens.tolist(), logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0].cpu(), flops
