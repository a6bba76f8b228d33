"""The keys of any model's config.json that do not change what its weights compute."""

_DESCRIPTIVE = (
    *("model_type", "architectures", "auto_map", "transformers_version", "_name_or_path", "_from_model_config"),
    *("_commit_hash", "name_or_path", "tokenizer_class", "finetuning_task", "task_specific_params", "prefix"),
    *("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "is_encoder_decoder", "unsloth_version"),
    *("bos_token_id", "sep_token_id", "decoder_start_token_id", "transformers.js_config", "unsloth_fixed"),
)
_HOW_PYTORCH_RUNS = (
    *("dtype", "torch_dtype", "use_cache", "output_past", "return_dict", "output_attentions", "output_hidden_states"),
    *("gradient_checkpointing", "chunk_size_feed_forward", "torchscript", "use_bfloat16", "tf_legacy_loss"),
    *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset", "cross_attention_hidden_size"),
)
# transformers 4 kept its defaults for generation here. jaxmp's are `generate`'s own.
_GENERATION = (
    *("max_length", "min_length", "do_sample", "early_stopping", "num_beams", "num_beam_groups", "diversity_penalty"),
    *("temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "length_penalty", "no_repeat_ngram_size"),
    *("encoder_no_repeat_ngram_size", "bad_words_ids", "num_return_sequences", "output_scores", "suppress_tokens"),
    *("return_dict_in_generate", "forced_bos_token_id", "forced_eos_token_id", "remove_invalid_values"),
    *("exponential_decay_length_penalty", "begin_suppress_tokens"),
)
HARMLESS_KEYS = frozenset({*_DESCRIPTIVE, *_HOW_PYTORCH_RUNS, *_GENERATION})
