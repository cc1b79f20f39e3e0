"""The places of a bucket's payloads in a message, and their encoding and decoding."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from lightning_distrain.averaging.pieces import Piece, segments
from lightning_distrain.compression import working_dtype
from lightning_distrain.compression.batch import Batch, Segment
from lightning_distrain.compression.built_in import Packed

_ALIGNMENT = 8


class MessageLayout:
    """Gives each piece of the tensors, which have one dtype and device, an aligned place for its payload."""

    def __init__(self, templates: Mapping[str, Tensor], compressor: Packed) -> None:
        self._templates, self._compressor = templates, compressor
        self.nbytes = 0

    def reserve(self, length: int) -> int:
        """Add ``length`` bytes to the message, and return their position."""
        offset = self.nbytes
        self.nbytes += length + -length % _ALIGNMENT
        return offset

    def place(self, pieces: Iterable[Piece]) -> list[Segment]:
        """Add the pieces' payloads to the message."""
        placed = []
        for piece in pieces:
            like, codec = self._templates[piece.name], self.codec(piece.name)
            for start, shape in segments(piece, like, may_split=codec.shardable):
                placed.append(Segment(piece.name, start, shape, self.reserve(codec.payload_bytes(shape))))
        return placed

    def codec(self, name: str) -> Packed:
        return self._compressor.for_tensor(self._templates[name])

    def payload(self, message: Tensor, segment: Segment) -> Tensor:
        return message[segment.offset : segment.offset + self.codec(segment.name).payload_bytes(segment.shape)]

    def batches(self, placed: Sequence[Segment]) -> list[Batch]:
        """Return a batch for each codec that these segments need."""
        like, by_codec = next(iter(self._templates.values())), dict[Packed, list[Segment]]()
        for segment in placed:
            by_codec.setdefault(self.codec(segment.name), []).append(segment)
        return [codec.batch(each, working_dtype(like.dtype), like.device) for codec, each in by_codec.items()]
