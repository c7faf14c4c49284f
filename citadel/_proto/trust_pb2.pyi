from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class WatchTrustRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TrustUpdate(_message.Message):
    __slots__ = ("state_id", "generation", "roots", "serving_root", "signers", "crls", "leaf_only", "crls_until", "margin_seconds", "max_staleness_seconds", "jwt_keys", "partners")
    class PartnersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    STATE_ID_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    ROOTS_FIELD_NUMBER: _ClassVar[int]
    SERVING_ROOT_FIELD_NUMBER: _ClassVar[int]
    SIGNERS_FIELD_NUMBER: _ClassVar[int]
    CRLS_FIELD_NUMBER: _ClassVar[int]
    LEAF_ONLY_FIELD_NUMBER: _ClassVar[int]
    CRLS_UNTIL_FIELD_NUMBER: _ClassVar[int]
    MARGIN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MAX_STALENESS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    JWT_KEYS_FIELD_NUMBER: _ClassVar[int]
    PARTNERS_FIELD_NUMBER: _ClassVar[int]
    state_id: str
    generation: int
    roots: _containers.RepeatedScalarFieldContainer[bytes]
    serving_root: bytes
    signers: _containers.RepeatedScalarFieldContainer[bytes]
    crls: _containers.RepeatedScalarFieldContainer[bytes]
    leaf_only: bool
    crls_until: int
    margin_seconds: int
    max_staleness_seconds: int
    jwt_keys: bytes
    partners: _containers.ScalarMap[str, bytes]
    def __init__(self, state_id: _Optional[str] = ..., generation: _Optional[int] = ..., roots: _Optional[_Iterable[bytes]] = ..., serving_root: _Optional[bytes] = ..., signers: _Optional[_Iterable[bytes]] = ..., crls: _Optional[_Iterable[bytes]] = ..., leaf_only: _Optional[bool] = ..., crls_until: _Optional[int] = ..., margin_seconds: _Optional[int] = ..., max_staleness_seconds: _Optional[int] = ..., jwt_keys: _Optional[bytes] = ..., partners: _Optional[_Mapping[str, bytes]] = ...) -> None: ...
