"""Two inference engines written in C++, on the same float32 weights. Each first converts them, untimed."""

import json
import os
import resource
import shutil
import subprocess
from pathlib import Path

from benchmarks.contestants import Result, timed
from benchmarks.jobs import Job

_THREADS = len(os.sched_getaffinity(0))


def write_ctranslate2(job: Job, folder: str) -> Result:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(job.model).convert(folder, quantization=job.dtype)
    return {}


def ctranslate2(job: Job) -> Result:
    import ctranslate2

    shared = Path(job.model, "shared_vocabulary.json")
    words = json.loads((shared if shared.exists() else Path(job.model, "vocabulary.json")).read_text(encoding="utf-8"))
    prompts, number = [[words[i] for i in row] for row in job.ids], {word: i for i, word in enumerate(words)}
    engine = (ctranslate2.Translator if shared.exists() else ctranslate2.Generator)(job.model, intra_threads=_THREADS)
    search = {"beam_size": job.beams, "no_repeat_ngram_size": job.search.get("no_repeat_ngram_size", 0)}

    def call() -> list[list[int]]:
        if shared.exists():
            lengths = {"min_decoding_length": job.new_tokens, "max_decoding_length": job.new_tokens}
            found = engine.translate_batch(prompts, **lengths, **search)
            return [[number[word] for word in each.hypotheses[0]] for each in found]
        lengths = {"min_length": job.new_tokens, "max_length": job.new_tokens}
        found = engine.generate_batch(prompts, include_prompt_in_result=False, **lengths, **search)
        return [each.sequences_ids[0] for each in found]

    return timed(call)


def write_llama_cpp(job: Job, folder: str) -> Result:
    import gguf
    import torch
    from transformers import AutoModelForCausalLM

    if not shutil.which("llama-bench"):
        raise ModuleNotFoundError(name="llama-bench")
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    config = model.config
    Path(folder).mkdir()
    writer = gguf.GGUFWriter(Path(folder, "model.gguf"), "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {}


def llama_cpp(job: Job) -> Result:
    """Its own benchmark. That feeds random tokens and chooses none, so there are no ids to compare."""
    command = ["llama-bench", "-m", f"{job.model}/model.gguf", "-t", str(_THREADS), "-o", "json", "-r", "5"]
    command += ["-p", "0", "-n", "0", "-pg", f"{job.length},{job.new_tokens - 1}"]  # the last token is never fed
    samples = sorted(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["samples_ns"])
    return {"seconds": samples[2] / 1e9, "memory": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024}
