"""Tiny configs and processors for the families that are not Qwen's. `tools.make_checkpoint` writes them.

Each has its own special tokens, and a short chat template with the same marks as the real one.
"""

import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TILED = ["smolvlm", "internvl", "llava_onevision"]
_SEEING = ("gemma3", "gemma4", "gemma4_unified", "glm4v", "mistral3", "qwen4", "qwen4_moe", "qwen4_exp")
HF_VISION = [name for name in _SEEING if name in tf.CONFIG_MAPPING]
HF_TEXT = ["gemma2", "granite"]  # with capped attention, and scaled logits
TEXT = dict(
    hidden_size=128, intermediate_size=192, num_hidden_layers=4, vocab_size=320, num_attention_heads=4,
    num_key_value_heads=2, head_dim=32, max_position_embeddings=4096,
)  # fmt: skip
VISION = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2)
SLIDING = dict(sliding_window=16, layer_types=["sliding_attention", "full_attention"] * 2)
CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML_TURN = "<|im_start|>{{ m.role }}\n", "<|im_end|>\n", "<|im_start|>assistant\n"
GEMMA_TURN = "<start_of_turn>{{ m.role }}\n", "<end_of_turn>\n", "<start_of_turn>assistant\n"


def template(turn, image="", video="", start=""):
    opening, closing, reply = turn
    return (
        f"{start}{{% for m in messages %}}{opening}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'video' %}}{video}"
        f"{{% else %}}{{{{ part.text }}}}{{% endif %}}{{% endfor %}}{{% endif %}}{closing}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{reply}{{% endif %}}"
    )


def tokenizer(specials, chat, eos, bos=None, fillers=0, **named):
    """With `bos`, it puts that before every text, as Gemma's and Mistral's do."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"Ġw{i}" for i in range(fillers))]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(dict.fromkeys([*specials, *named.values()])))
    if bos:
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, backend.token_to_id(bos))])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, bos_token=bos, pad_token=specials[0], chat_template=chat,
        extra_special_tokens=named,
    )  # fmt: skip


def smolvlm():
    rows = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    specials = [*CHATML, "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *rows]
    turn = "{{ m.role | capitalize }}:", "<end_of_utterance>\n", "Assistant:"
    words = tokenizer(specials, template(turn, "<image>", start="<|im_start|>"), "<end_of_utterance>")
    sizes = dict(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    processor = tf.SmolVLMProcessor(tf.SmolVLMImageProcessor(**sizes), words, tf.SmolVLMVideoProcessor(**sizes), 16)
    return processor, dict(
        text_config={**TEXT, "model_type": "llama"},
        vision_config={**VISION, "image_size": 64, "patch_size": 8},
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=words.pad_token_id,
    )


def internvl(fillers=0):
    named = dict(
        start_image_token="<img>", end_image_token="</img>", context_image_token="<IMG_CONTEXT>", video_token="<video>"
    )
    chat = template(CHATML_TURN, "<IMG_CONTEXT>\n", "<video>\n")
    words = tokenizer(CHATML, chat, "<|im_end|>", fillers=fillers, **named)
    size = {"height": 32, "width": 32}
    images = tf.GotOcr2ImageProcessor(size=size, max_patches=4)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    return tf.InternVLProcessor(images, words, tf.InternVLVideoProcessor(size=size), 4), dict(
        text_config={**TEXT, "model_type": "qwen2", "rope_parameters": rope},
        vision_config={**VISION, "image_size": 32, "patch_size": 8, "attention_bias": True},
        image_token_id=words.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )


def internvl_2b():
    """InternViT-300M, which is transformers' default, on Qwen3-1.7B's shape."""
    tiny, settings = internvl(fillers=151936 - TEXT["vocab_size"])
    size = {"height": 448, "width": 448}
    images = tf.GotOcr2ImageProcessor(size=size, max_patches=12)
    text = dict(
        model_type="qwen3", hidden_size=2048, intermediate_size=6144, num_hidden_layers=28, vocab_size=151936,
        num_attention_heads=16, num_key_value_heads=8, head_dim=128, max_position_embeddings=32768,
    )  # fmt: skip
    settings |= dict(text_config=text, vision_config={"attention_bias": True}, image_seq_length=256)
    return tf.InternVLProcessor(images, tiny.tokenizer, tf.InternVLVideoProcessor(size=size), 256), settings


def llava_onevision():
    words = tokenizer([*CHATML, "<image>", "<video>"], template(CHATML_TURN, "<image>", "<video>"), "<|im_end|>")
    size = {"height": 32, "width": 32}
    grids = [[32, 32], [32, 64], [64, 32], [64, 64]]
    images = tf.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=grids)
    return tf.LlavaOnevisionProcessor(images, words, tf.LlavaOnevisionVideoProcessor(size=size), 16, "full"), dict(
        text_config={**TEXT, "model_type": "qwen2"},
        vision_config={
            **VISION,
            "model_type": "siglip_vision_model",
            "image_size": 32,
            "patch_size": 8,
            "vision_use_head": False,
        },
        image_token_index=words.convert_tokens_to_ids("<image>"),
        video_token_index=words.convert_tokens_to_ids("<video>"),
        image_grid_pinpoints=grids,
        tie_word_embeddings=True,
    )


def gemma_tokenizer(image, video="", fillers=0, **named):
    specials = ["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>", *filter(None, [video])]
    return tokenizer(
        specials, template(GEMMA_TURN, image, video, "{{ bos_token }}"), "<eos>", "<bos>", fillers, **named
    )


def gemma3():
    named = dict(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    words = gemma_tokenizer("<start_of_image>", **named)
    words.add_tokens(["\n" * count for count in range(1, 5)])  # those around an image merge with their neighbours
    images = tf.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    return tf.Gemma3Processor(images, words, image_seq_length=9), dict(
        text_config={**TEXT, **SLIDING, "query_pre_attn_scalar": 32},
        vision_config={**VISION, "image_size": 48, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=9,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        image_token_index=words.image_token_id,
    )


def gemma4():
    named = dict(boi_token="<|image>", eoi_token="<image|>", image_token="<|image|>")
    named |= dict(boa_token="<|audio>", eoa_token="<audio|>", audio_token="<|audio|>")
    words = gemma_tokenizer("<|image|>", "<|video|>", **named)
    sizes = dict(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2)
    images, clips = tf.Gemma4ImageProcessor(**sizes), tf.Gemma4VideoProcessor(**sizes)
    text = dict(
        global_head_dim=64, num_kv_shared_layers=2, hidden_size_per_layer_input=16, vocab_size_per_layer_input=320,
        use_bidirectional_attention="vision", final_logit_softcapping=3.0, pad_token_id=words.pad_token_id,
    )  # fmt: skip
    vision = dict(head_dim=32, num_key_value_heads=2, patch_size=4, pooling_kernel_size=2, position_embedding_size=64)
    return tf.Gemma4Processor(tf.Gemma4AudioFeatureExtractor(), images, words, clips), dict(
        text_config={**TEXT, **SLIDING, **text},
        vision_config={**VISION, **vision, "standardize": True, "default_output_length": 70},
        video_token_id=words.convert_tokens_to_ids("<|video|>"),
        **{f"{name}_id": words.convert_tokens_to_ids(token) for name, token in named.items() if name != "eoa_token"},
        eoa_token_index=words.eoa_token_id,
    )


def gemma4_unified():
    """It has no tower: patches are projected straight into the language model. Its keys are also its values."""
    processor, settings = gemma4()
    sizes = dict(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2)
    images, clips = tf.Gemma4UnifiedImageProcessor(**sizes), tf.Gemma4UnifiedVideoProcessor(**sizes)
    text = {name: value for name, value in settings["text_config"].items() if "per_layer" not in name}
    text |= dict(num_kv_shared_layers=0, attention_k_eq_v=True, num_global_key_value_heads=1)
    vision = dict(patch_size=4, pooling_kernel_size=2, mm_embed_dim=64, output_proj_dims=64, mm_posemb_size=70)
    processor = tf.Gemma4UnifiedProcessor(tf.Gemma4UnifiedAudioFeatureExtractor(), images, processor.tokenizer, clips)
    return processor, settings | dict(text_config=text, vision_config=vision)


def gemma3_4b():
    """The published shape of Gemma 3 4B, with SigLIP at 896 pixels."""
    named = dict(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    words = gemma_tokenizer("<start_of_image>", fillers=262208 - TEXT["vocab_size"], **named)
    words.add_tokens(["\n" * count for count in range(1, 5)])
    text = dict(
        hidden_size=2560, intermediate_size=10240, num_hidden_layers=34, vocab_size=262208, num_attention_heads=8,
        num_key_value_heads=4, head_dim=256, sliding_window=1024,
    )  # fmt: skip
    vision = dict(
        hidden_size=1152, intermediate_size=4304, num_hidden_layers=27, num_attention_heads=16, image_size=896,
        patch_size=14, vision_use_head=False,
    )  # fmt: skip
    return tf.Gemma3Processor(tf.Gemma3ImageProcessor(size={"height": 896, "width": 896}), words), dict(
        text_config=text,
        vision_config=vision,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        image_token_index=words.image_token_id,
    )


def glm4v():
    marks = {
        f"{kind}_{end}": f"<|{word}_of_{kind}|>"
        for kind in ("image", "video")
        for end, word in (("start", "begin"), ("end", "end"))
    }
    marks |= {"image": "<|image|>", "video": "<|video|>"}
    image, video = (f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video"))
    chat = template(
        ("{{ '<|user|>' if m.role == 'user' else '<|' + m.role + '|>' }}\n", "", "<|assistant|>\n"),
        image,
        video,
        "[gMASK]<sop>",
    )
    specials = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", *marks.values()]
    words = tokenizer(specials, chat, "<|endoftext|>")
    size = {"shortest_edge": 56**2, "longest_edge": 2**20}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}
    return tf.Glm4vProcessor(tf.Glm4vImageProcessor(size=size), words, tf.Glm4vVideoProcessor(size=size)), dict(
        text_config={**TEXT, "rope_parameters": rope, "pad_token_id": None, "attention_bias": True},
        vision_config=dict(
            depth=2, hidden_size=64, num_heads=2, intermediate_size=96, out_hidden_size=128, image_size=112
        ),
        **{f"{name}_token_id": words.convert_tokens_to_ids(token) for name, token in marks.items()},
    )


def mistral3():
    turn = "{% if m.role == 'user' %}[INST]{% endif %}", "{{ '[/INST]' if m.role == 'user' else '</s>' }}", ""
    specials = ["<pad>", "</s>", "<s>", "[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    words = tokenizer(specials, template(turn, "[IMG]"), "</s>", "<s>")  # the processor adds the first token
    images = tf.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14)
    return tf.PixtralProcessor(images, words, patch_size=14, spatial_merge_size=2), dict(
        text_config={**TEXT, "model_type": "mistral", "sliding_window": None},
        vision_config={**VISION, "model_type": "pixtral", "head_dim": 32, "image_size": 112, "patch_size": 14},
        image_token_index=words.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )


def qwen4(fillers=0):
    marks = {
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
    }
    image, video = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
    words = tokenizer([*CHATML, *marks.values()], template(CHATML_TURN, image, video), "<|im_end|>", fillers=fillers)
    sizes = dict(patch_size=16, size={"shortest_edge": 64**2, "longest_edge": 2**20})
    text = dict(
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=16,
        layer_types=["linear_attention", "indexed_attention"] * 2, hc_count=2, hc_lowrank=8, indexer_n_heads=8,
        indexer_head_dim=32, indexer_budget=32,
        rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[3, 3, 2], partial_rotary_factor=0.5),
    )  # fmt: skip
    vision = dict(
        depth=2, hidden_size=64, intermediate_size=96, num_heads=2, out_hidden_size=128, num_position_embeddings=64
    )
    return tf.Qwen3VLProcessor(tf.Qwen2VLImageProcessor(**sizes), words, tf.Qwen3VLVideoProcessor(**sizes)), dict(
        text_config={**TEXT, **text},
        vision_config=vision,
        **{f"{name}_token_id": words.convert_tokens_to_ids(token) for name, token in marks.items()},
    )


def qwen4_2b():
    """No published shape: Qwen3.5 2B's widths, depth and tower, with transformers' defaults for all that is new."""
    processor, settings = qwen4(fillers=248320 - TEXT["vocab_size"])
    settings["text_config"] = dict(
        hidden_size=2048, intermediate_size=6144, num_hidden_layers=24, num_attention_heads=8,
        linear_num_value_heads=16, layer_types=(["linear_attention"] * 3 + ["indexed_attention"]) * 6,
        rope_parameters=dict(
            rope_type="default", rope_theta=1e7, mrope_section=[11, 11, 10], partial_rotary_factor=0.25
        ),
    )  # fmt: skip
    settings["vision_config"] = dict(
        depth=24, hidden_size=1024, intermediate_size=4096, num_heads=16, out_hidden_size=2048
    )
    return processor, settings


def qwen4_moe():
    """With experts, and embeddings of n-grams."""
    processor, settings = qwen4()
    del settings["text_config"]["intermediate_size"]
    settings["text_config"] |= dict(
        num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32,
        ple_layer_ids=[1], ple_embed_dim=32, heads_per_ngram=2, ngram_vocab_size_base=200, split_ngram_parts=2,
        eos_token_id=processor.tokenizer.eos_token_id, indexer_kv_heads=1, indexer_compress_ratio=4,
    )  # fmt: skip
    return processor, settings


def qwen4_exp():
    """Its published config calls the indexed layers full ones."""
    processor, settings = qwen4_moe()
    settings["text_config"]["layer_types"] = ["linear_attention", "full_attention"] * 2
    return processor, settings


def gemma2():
    caps = dict(attn_logit_softcapping=1.0, final_logit_softcapping=3.0, query_pre_attn_scalar=32)
    return gemma_tokenizer(""), {**TEXT, **SLIDING, **caps}


def granite():
    return tokenizer(CHATML, template(CHATML_TURN), "<|im_end|>"), {**TEXT, "logits_scaling": 4.0}


def write_config(family, folder, size="tiny"):
    """And the processor's files. Gives the config and the tokenizer."""
    processor, settings = globals()[family if size == "tiny" else f"{family}_{size}"]()
    words = getattr(processor, "tokenizer", processor)
    processor.chat_template = words.chat_template
    processor.save_pretrained(folder)
    return tf.AutoConfig.for_model(family, **settings), words
