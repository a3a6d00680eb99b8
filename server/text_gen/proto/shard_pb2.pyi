from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DraftSource(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NO_DRAFT_SOURCE: _ClassVar[DraftSource]
    DRAFT_MODEL: _ClassVar[DraftSource]
    MTP_HEAD: _ClassVar[DraftSource]

class RowFlag(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NONE: _ClassVar[RowFlag]
    SAMPLE: _ClassVar[RowFlag]
    SCORE: _ClassVar[RowFlag]
    MASKED: _ClassVar[RowFlag]
NO_DRAFT_SOURCE: DraftSource
DRAFT_MODEL: DraftSource
MTP_HEAD: DraftSource
NONE: RowFlag
SAMPLE: RowFlag
SCORE: RowFlag
MASKED: RowFlag

class StartRequest(_message.Message):
    __slots__ = ("version", "max_step_tokens", "slots", "max_total_tokens", "cache_tokens", "tokenizer_size", "tokenizer_eos_token_ids")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    version: str
    max_step_tokens: int
    slots: int
    max_total_tokens: int
    cache_tokens: int
    tokenizer_size: int
    tokenizer_eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, version: _Optional[str] = ..., max_step_tokens: _Optional[int] = ..., slots: _Optional[int] = ..., max_total_tokens: _Optional[int] = ..., cache_tokens: _Optional[int] = ..., tokenizer_size: _Optional[int] = ..., tokenizer_eos_token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class StartResponse(_message.Message):
    __slots__ = ("version", "device", "dtype", "vocab_size", "context_length", "eos_token_ids", "block_size", "pool_blocks", "can_chunk", "can_share_blocks", "pipeline_depth", "length_scaling", "can_exceed_context", "is_encoder_decoder", "sampling_defaults", "cache_groups", "can_verify_drafts", "draft_source", "adapter_slots", "images", "no_images_reason", "has_unused_vision_tower")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    POOL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CAN_CHUNK_FIELD_NUMBER: _ClassVar[int]
    CAN_SHARE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_DEPTH_FIELD_NUMBER: _ClassVar[int]
    LENGTH_SCALING_FIELD_NUMBER: _ClassVar[int]
    CAN_EXCEED_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    IS_ENCODER_DECODER_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    CACHE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    CAN_VERIFY_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_SOURCE_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SLOTS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    NO_IMAGES_REASON_FIELD_NUMBER: _ClassVar[int]
    HAS_UNUSED_VISION_TOWER_FIELD_NUMBER: _ClassVar[int]
    version: str
    device: str
    dtype: str
    vocab_size: int
    context_length: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    block_size: int
    pool_blocks: _containers.RepeatedScalarFieldContainer[int]
    can_chunk: bool
    can_share_blocks: bool
    pipeline_depth: int
    length_scaling: LengthScaling
    can_exceed_context: bool
    is_encoder_decoder: bool
    sampling_defaults: SamplingDefaults
    cache_groups: _containers.RepeatedCompositeFieldContainer[CacheGroup]
    can_verify_drafts: bool
    draft_source: DraftSource
    adapter_slots: int
    images: ImageSupport
    no_images_reason: str
    has_unused_vision_tower: bool
    def __init__(self, version: _Optional[str] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., vocab_size: _Optional[int] = ..., context_length: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., block_size: _Optional[int] = ..., pool_blocks: _Optional[_Iterable[int]] = ..., can_chunk: bool = ..., can_share_blocks: bool = ..., pipeline_depth: _Optional[int] = ..., length_scaling: _Optional[_Union[LengthScaling, _Mapping]] = ..., can_exceed_context: bool = ..., is_encoder_decoder: bool = ..., sampling_defaults: _Optional[_Union[SamplingDefaults, _Mapping]] = ..., cache_groups: _Optional[_Iterable[_Union[CacheGroup, _Mapping]]] = ..., can_verify_drafts: bool = ..., draft_source: _Optional[_Union[DraftSource, str]] = ..., adapter_slots: _Optional[int] = ..., images: _Optional[_Union[ImageSupport, _Mapping]] = ..., no_images_reason: _Optional[str] = ..., has_unused_vision_tower: bool = ...) -> None: ...

class ImageSupport(_message.Message):
    __slots__ = ("placeholder", "before", "after", "token_id", "row_width", "is_bidirectional")
    PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    ROW_WIDTH_FIELD_NUMBER: _ClassVar[int]
    IS_BIDIRECTIONAL_FIELD_NUMBER: _ClassVar[int]
    placeholder: str
    before: str
    after: str
    token_id: int
    row_width: int
    is_bidirectional: bool
    def __init__(self, placeholder: _Optional[str] = ..., before: _Optional[str] = ..., after: _Optional[str] = ..., token_id: _Optional[int] = ..., row_width: _Optional[int] = ..., is_bidirectional: bool = ...) -> None: ...

class CheckAdapterRequest(_message.Message):
    __slots__ = ("source",)
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    source: str
    def __init__(self, source: _Optional[str] = ...) -> None: ...

class CheckAdapterResponse(_message.Message):
    __slots__ = ("fingerprint",)
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    def __init__(self, fingerprint: _Optional[str] = ...) -> None: ...

class LoadAdapterRequest(_message.Message):
    __slots__ = ("slot", "source", "fingerprint")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    slot: int
    source: str
    fingerprint: str
    def __init__(self, slot: _Optional[int] = ..., source: _Optional[str] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class LoadAdapterResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EncodeImageRequest(_message.Message):
    __slots__ = ("data", "only_tokens")
    DATA_FIELD_NUMBER: _ClassVar[int]
    ONLY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    only_tokens: bool
    def __init__(self, data: _Optional[bytes] = ..., only_tokens: bool = ...) -> None: ...

class EncodeImageResponse(_message.Message):
    __slots__ = ("replacement", "rows", "grid_width", "embeddings")
    REPLACEMENT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    GRID_WIDTH_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    replacement: str
    rows: int
    grid_width: int
    embeddings: bytes
    def __init__(self, replacement: _Optional[str] = ..., rows: _Optional[int] = ..., grid_width: _Optional[int] = ..., embeddings: _Optional[bytes] = ...) -> None: ...

class CacheGroup(_message.Message):
    __slots__ = ("kind", "window", "pool")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FULL: _ClassVar[CacheGroup.Kind]
        WINDOW: _ClassVar[CacheGroup.Kind]
        STATE: _ClassVar[CacheGroup.Kind]
    FULL: CacheGroup.Kind
    WINDOW: CacheGroup.Kind
    STATE: CacheGroup.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    kind: CacheGroup.Kind
    window: int
    pool: int
    def __init__(self, kind: _Optional[_Union[CacheGroup.Kind, str]] = ..., window: _Optional[int] = ..., pool: _Optional[int] = ...) -> None: ...

class SamplingDefaults(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "bad_words", "frequency_penalty", "presence_penalty", "min_new_tokens", "stop_strings")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    MIN_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_STRINGS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    repetition_penalty: float
    bad_words: _containers.RepeatedCompositeFieldContainer[TokenSequence]
    frequency_penalty: float
    presence_penalty: float
    min_new_tokens: int
    stop_strings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., typical_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., bad_words: _Optional[_Iterable[_Union[TokenSequence, _Mapping]]] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., min_new_tokens: _Optional[int] = ..., stop_strings: _Optional[_Iterable[str]] = ...) -> None: ...

class LengthScaling(_message.Message):
    __slots__ = ("kind", "threshold")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PROMPT_LENGTH: _ClassVar[LengthScaling.Kind]
        SWITCH: _ClassVar[LengthScaling.Kind]
    PROMPT_LENGTH: LengthScaling.Kind
    SWITCH: LengthScaling.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    kind: LengthScaling.Kind
    threshold: int
    def __init__(self, kind: _Optional[_Union[LengthScaling.Kind, str]] = ..., threshold: _Optional[int] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("step", "masks")
    STEP_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    step: Step
    masks: Masks
    def __init__(self, step: _Optional[_Union[Step, _Mapping]] = ..., masks: _Optional[_Union[Masks, _Mapping]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("id", "admissions", "block_edits", "slots", "starts", "counts", "flags", "draft_counts", "drafts", "restores", "snapshots", "lookaheads", "image_embeddings")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADMISSIONS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_EDITS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    FLAGS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_COUNTS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    RESTORES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    LOOKAHEADS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    id: int
    admissions: _containers.RepeatedCompositeFieldContainer[Admit]
    block_edits: bytes
    slots: bytes
    starts: bytes
    counts: bytes
    flags: bytes
    draft_counts: bytes
    drafts: bytes
    restores: bytes
    snapshots: bytes
    lookaheads: _containers.RepeatedCompositeFieldContainer[Lookahead]
    image_embeddings: bytes
    def __init__(self, id: _Optional[int] = ..., admissions: _Optional[_Iterable[_Union[Admit, _Mapping]]] = ..., block_edits: _Optional[bytes] = ..., slots: _Optional[bytes] = ..., starts: _Optional[bytes] = ..., counts: _Optional[bytes] = ..., flags: _Optional[bytes] = ..., draft_counts: _Optional[bytes] = ..., drafts: _Optional[bytes] = ..., restores: _Optional[bytes] = ..., snapshots: _Optional[bytes] = ..., lookaheads: _Optional[_Iterable[_Union[Lookahead, _Mapping]]] = ..., image_embeddings: _Optional[bytes] = ...) -> None: ...

class Lookahead(_message.Message):
    __slots__ = ("row", "count", "chance_at_zero", "chance_at_one", "min_chance")
    ROW_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    CHANCE_AT_ZERO_FIELD_NUMBER: _ClassVar[int]
    CHANCE_AT_ONE_FIELD_NUMBER: _ClassVar[int]
    MIN_CHANCE_FIELD_NUMBER: _ClassVar[int]
    row: int
    count: int
    chance_at_zero: float
    chance_at_one: float
    min_chance: float
    def __init__(self, row: _Optional[int] = ..., count: _Optional[int] = ..., chance_at_zero: _Optional[float] = ..., chance_at_one: _Optional[float] = ..., min_chance: _Optional[float] = ...) -> None: ...

class Admit(_message.Message):
    __slots__ = ("slot", "tokens", "prompt_length", "sampling", "traceparent", "adapter_slot", "images")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SLOT_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    slot: int
    tokens: bytes
    prompt_length: int
    sampling: Sampling
    traceparent: str
    adapter_slot: int
    images: _containers.RepeatedCompositeFieldContainer[ImageSpan]
    def __init__(self, slot: _Optional[int] = ..., tokens: _Optional[bytes] = ..., prompt_length: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., traceparent: _Optional[str] = ..., adapter_slot: _Optional[int] = ..., images: _Optional[_Iterable[_Union[ImageSpan, _Mapping]]] = ...) -> None: ...

class ImageSpan(_message.Message):
    __slots__ = ("start", "length", "grid_width")
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    GRID_WIDTH_FIELD_NUMBER: _ClassVar[int]
    start: int
    length: int
    grid_width: int
    def __init__(self, start: _Optional[int] = ..., length: _Optional[int] = ..., grid_width: _Optional[int] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("watermark", "repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias", "min_new_tokens", "stop_token_ids", "allowed_token_ids", "bad_words", "temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "top_n", "raw_logprobs")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    WATERMARK_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    MIN_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TOP_N_FIELD_NUMBER: _ClassVar[int]
    RAW_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    watermark: Watermark
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    min_new_tokens: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    allowed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    bad_words: _containers.RepeatedCompositeFieldContainer[TokenSequence]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    seed: int
    top_n: int
    raw_logprobs: bool
    def __init__(self, watermark: _Optional[_Union[Watermark, _Mapping]] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., min_new_tokens: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., allowed_token_ids: _Optional[_Iterable[int]] = ..., bad_words: _Optional[_Iterable[_Union[TokenSequence, _Mapping]]] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., typical_p: _Optional[float] = ..., seed: _Optional[int] = ..., top_n: _Optional[int] = ..., raw_logprobs: bool = ...) -> None: ...

class TokenSequence(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Watermark(_message.Message):
    __slots__ = ("gamma", "delta")
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    gamma: float
    delta: float
    def __init__(self, gamma: _Optional[float] = ..., delta: _Optional[float] = ...) -> None: ...

class Masks(_message.Message):
    __slots__ = ("step_id", "allowed")
    STEP_ID_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    step_id: int
    allowed: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, step_id: _Optional[int] = ..., allowed: _Optional[_Iterable[bytes]] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("step_id", "tokens", "logprobs", "details", "errors", "device_nanoseconds", "token_counts", "proposals", "lookahead_nanoseconds")
    STEP_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NANOSECONDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNTS_FIELD_NUMBER: _ClassVar[int]
    PROPOSALS_FIELD_NUMBER: _ClassVar[int]
    LOOKAHEAD_NANOSECONDS_FIELD_NUMBER: _ClassVar[int]
    step_id: int
    tokens: bytes
    logprobs: bytes
    details: _containers.RepeatedCompositeFieldContainer[RowDetails]
    errors: _containers.RepeatedCompositeFieldContainer[RowError]
    device_nanoseconds: int
    token_counts: bytes
    proposals: _containers.RepeatedCompositeFieldContainer[Proposal]
    lookahead_nanoseconds: int
    def __init__(self, step_id: _Optional[int] = ..., tokens: _Optional[bytes] = ..., logprobs: _Optional[bytes] = ..., details: _Optional[_Iterable[_Union[RowDetails, _Mapping]]] = ..., errors: _Optional[_Iterable[_Union[RowError, _Mapping]]] = ..., device_nanoseconds: _Optional[int] = ..., token_counts: _Optional[bytes] = ..., proposals: _Optional[_Iterable[_Union[Proposal, _Mapping]]] = ..., lookahead_nanoseconds: _Optional[int] = ...) -> None: ...

class Proposal(_message.Message):
    __slots__ = ("row", "tokens", "probabilities")
    ROW_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    row: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    probabilities: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, row: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., probabilities: _Optional[_Iterable[float]] = ...) -> None: ...

class RowDetails(_message.Message):
    __slots__ = ("row", "top", "prompt_logprobs", "prompt_top")
    ROW_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOP_FIELD_NUMBER: _ClassVar[int]
    row: int
    top: _containers.RepeatedCompositeFieldContainer[TopTokens]
    prompt_logprobs: _containers.RepeatedScalarFieldContainer[float]
    prompt_top: _containers.RepeatedCompositeFieldContainer[TopTokens]
    def __init__(self, row: _Optional[int] = ..., top: _Optional[_Iterable[_Union[TopTokens, _Mapping]]] = ..., prompt_logprobs: _Optional[_Iterable[float]] = ..., prompt_top: _Optional[_Iterable[_Union[TopTokens, _Mapping]]] = ...) -> None: ...

class TopTokens(_message.Message):
    __slots__ = ("ids", "logprobs")
    IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class RowError(_message.Message):
    __slots__ = ("row", "message", "spoils_cache")
    ROW_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    SPOILS_CACHE_FIELD_NUMBER: _ClassVar[int]
    row: int
    message: str
    spoils_cache: bool
    def __init__(self, row: _Optional[int] = ..., message: _Optional[str] = ..., spoils_cache: bool = ...) -> None: ...
