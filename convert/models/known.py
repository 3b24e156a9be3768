"""Every setting that upstream's classes take, and what becomes of it here."""

from convert.checkpoint.settings import Known

_DROPOUT = "dropout attention_dropout activation_dropout hidden_dropout initializer_range init_std "
TRANSFORMERS = Known(
    used="transformers_weights",
    harmless=_DROPOUT
    + "model_type architectures transformers_version dtype torch_dtype return_dict use_cache "
    "output_hidden_states output_attentions chunk_size_feed_forward problem_type id2label label2id is_encoder_decoder "
    "bos_token_id eos_token_id pad_token_id gradient_checkpointing attn_implementation "
    "quantization_config "  # the tensors decide
    # What transformers 4 wrote into every nested config.
    "add_cross_attention cross_attention_hidden_size finetuning_task is_decoder prefix pruned_heads sep_token_id "
    "task_specific_params tf_legacy_loss tie_encoder_decoder tokenizer_class torchscript use_bfloat16",
    # auto_map names code in the checkpoint, which is never run, and without which it is another model.
    fixed={"is_causal": True, "use_bidirectional_attention": False, "auto_map": None},
)
# How text is searched for is the runtime's choice, so a file holds none of it. Old configs have these keys too.
SEARCH = Known(
    used="suppress_tokens begin_suppress_tokens decoder_start_token_id",
    harmless="transformers_version bos_token_id eos_token_id pad_token_id max_length max_new_tokens use_cache "
    "cache_implementation output_attentions output_hidden_states output_scores output_logits return_dict_in_generate "
    "temperature top_k top_p typical_p epsilon_cutoff eta_cutoff "  # they act only with do_sample
    "early_stopping length_penalty num_beam_groups diversity_penalty "  # and these with num_beams
    "num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold assistant_lookbehind "
    "target_lookbehind remove_invalid_values num_return_sequences",
    noted={"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "encoder_repetition_penalty": 1.0}
    | {"no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "min_length": 0, "bad_words_ids": None},
)
WHISPER_SEARCH = SEARCH | Known(
    used="is_multilingual lang_to_id task_to_id no_timestamps_token_id prev_sot_token_id forced_decoder_ids",
    harmless="alignment_heads max_initial_timestamp_index return_timestamps",
    noted={"language": None, "task": "transcribe"},
)
WHISPER = (
    TRANSFORMERS
    | WHISPER_SEARCH
    | Known(
        used="vocab_size num_mel_bins d_model encoder_layers decoder_layers encoder_attention_heads "
        "decoder_attention_heads encoder_ffn_dim decoder_ffn_dim max_source_positions max_target_positions "
        "tie_word_embeddings",
        harmless="num_hidden_layers encoder_layerdrop decoder_layerdrop apply_spec_augment mask_time_prob "
        "mask_time_length mask_time_min_masks mask_feature_prob mask_feature_length mask_feature_min_masks "
        "median_filter_width use_weighted_layer_sum classifier_proj_size",
        fixed={"activation_function": "gelu", "scale_embedding": False},
    )
)
LOG_MEL = Known(
    used="feature_size chunk_length",
    harmless="feature_extractor_type processor_class return_attention_mask n_samples nb_max_frames n_window "
    "mel_filters",  # old configs list them, and transformers computes its own
    fixed={
        "sampling_rate": 16000,
        "n_fft": 400,
        "hop_length": 160,
        "padding_value": 0,
        "padding_side": "right",
    }
    | {"min_length": 8000},
    noted={"dither": 0},
)

QWEN3 = (
    TRANSFORMERS
    | SEARCH
    | Known(
        used="vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim "
        "max_position_embeddings rms_norm_eps tie_word_embeddings rope_theta rope_scaling rope_parameters layer_types",
        harmless="sliding_window max_window_layers",  # without use_sliding_window
        fixed={
            "hidden_act": "silu",
            "attention_bias": False,
            "use_sliding_window": False,
            "partial_rotary_factor": 1,
        },
    )
)
QWEN3_ASR = (
    TRANSFORMERS
    | SEARCH
    | Known(
        used="audio_config text_config audio_token_id audio_start_token_id audio_end_token_id tie_word_embeddings",
        harmless="timestamp_token_id token_classification_bias support_languages user_token_id",
    )
)
QWEN3_ASR_AUDIO = (
    TRANSFORMERS
    | SEARCH
    | Known(
        used="num_mel_bins encoder_layers encoder_attention_heads encoder_ffn_dim d_model n_window n_window_infer "
        "output_dim downsample_hidden_size max_source_positions conv_chunksize",
        harmless="max_position_embeddings num_hidden_layers tie_word_embeddings",  # a table's length; two leftovers
        fixed={"activation_function": "gelu", "scale_embedding": False},
    )
)

NANO = TRANSFORMERS | Known(
    used="audio_config adaptor_config text_config tie_word_embeddings", harmless="audio_token_id"
)
_NANO_STACK = TRANSFORMERS | Known(
    used="hidden_size num_attention_heads intermediate_size num_hidden_layers",
    fixed={"hidden_act": "relu", "layer_norm_eps": 1e-5},
)
NANO_AUDIO = _NANO_STACK | Known(
    used="num_mel_bins num_stacked_frames num_timestamp_prediction_layers fsmn_kernel_size",
    harmless="max_position_embeddings",
)
NANO_ADAPTOR = _NANO_STACK | Known(used="projector_hidden_size", fixed={"projector_hidden_act": "relu"})
NANO_FRONT_END = Known(
    used="feature_size num_frames_lfr",
    harmless="feature_extractor_type processor_class return_attention_mask padding_value padding_side",  # masked
    fixed={
        "sampling_rate": 16000,
        "frame_length": 25,
        "frame_shift": 10,
        "stride_lfr": 6,
        "window": "hamming",
    },
)

_FROZEN = "freeze freeze_layer_num "
SANM = Known(
    used="input_size output_size attention_heads linear_units num_blocks tp_blocks kernel_size sanm_shfit",
    harmless=_FROZEN
    + "dropout_rate positional_dropout_rate attention_dropout_rate stochastic_depth_rate hub "
    # funasr's class takes these, and builds the same model whatever they are.
    "input_layer pos_enc_class normalize_before concat_after positionwise_layer_type positionwise_conv_kernel_size "
    "padding_idx selfattention_layer_type feat_permute",
)
KALDI = Known(
    used="cmvn_file n_mels frame_length frame_shift lfr_m lfr_n",
    harmless="filter_length_min filter_length_max dither",  # noise, which both sides leave out
    fixed={"fs": 16000, "window": "hamming", "snip_edges": True, "upsacle_samples": True},
)
FUNASR_ADAPTOR = Known(
    used="downsample_rate encoder_dim llm_dim ffn_dim n_layer attention_heads use_low_frame_rate",
    harmless=_FROZEN + "dropout_rate attention_dropout_rate",
)
# A funasr config's top level, where every other key belongs to training. The last two rename and skip weights.
_FUNASR = {"frontend": "WavFrontend", "normalize": None, "scope_map": None, "excludes": None}
SENSEVOICE = Known(
    used="encoder_conf input_size vocab_size",
    harmless="specaug specaug_conf normalize_conf ctc_conf ignore_id sos eos length_normalized_loss",
    fixed=_FUNASR | {"model": "SenseVoiceSmall", "encoder": "SenseVoiceEncoderSmall", "blank_id": 0},
)
FUNASR_NANO = Known(fixed=_FUNASR | {"model": "FunASRNano", "audio_adaptor": "Transformer"})

# sentence-transformers' sentence_bert_config.json and config_sentence_transformers.json.
SENTENCE_MODULE = Known(
    harmless="max_seq_length unpad_inputs",
    fixed={
        "do_lower_case": False,
        "transformer_task": "feature-extraction",
        "module_output_name": "token_embeddings",
    }
    | {"modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}}
    | dict.fromkeys(("query_length", "document_length", "query_expansion"))
    | {
        f"{kind}_{end}": {}
        for kind in ("model", "config", "tokenizer", "processor", "processing")
        for end in ("args", "kwargs")
    },
)
SENTENCE_MODEL = Known(
    harmless="prompts similarity_fn_name",
    fixed={"model_type": "SentenceTransformer"},
    noted={"default_prompt_name": None, "truncate_dim": None},
)
