"""Writes a distributed checkpoint with torch's writer. Its ``save`` would send pickles between the workers."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor

from lightning_distrain.checkpoint import files
from lightning_distrain.comm import wire
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.mesh import mesh_of
from lightning_distrain.errors import CheckpointError
from lightning_distrain.model_parallel import joining
from lightning_distrain.model_parallel.folder import FORMAT_VERSION, INDEX, REFERENCE, check_whole
from lightning_distrain.model_parallel.shard_spec import local_of, spec_of


def write_folder(state: dict[str, Any], path: Path, comm: Communicator) -> None:
    """Write ``state`` as a folder, atomically. Every worker must call it, and those of the first replica write."""
    path, draft = comm.all_gather_object(
        "the place of a checkpoint", (path.absolute(), files.new_draft(path.absolute()))
    )[0]
    chunks = _Chunks(mesh_of(comm).group)
    if comm.place.replica == 0:
        state = chunks.set_aside(joining.with_holders(state, comm))
    outline = joining.join(state, comm)
    report: Any = []
    try:
        report = chunks.write(draft) if comm.place.replica == 0 and comm.job.may_write else []
    except Exception as error:
        report = f"Worker {comm.rank}: {type(error).__name__}: {error}"
    reports = comm.gather_object("the writing of a checkpoint's parts", report) or []

    def finish() -> None:
        try:
            if problem := next((each for each in reports if isinstance(each, str)), None):
                raise CheckpointError(problem)
            tensors = _tensors_of([chunk for each in reports for chunk in each])
            check_whole(draft, tensors)
            _write_torchs_index(draft, tensors)
            index = {"format_version": FORMAT_VERSION, "state": outline, "tensors": tensors}
            files.replace_file(index, draft / INDEX, comm)
            _put_in_place(draft, path)
        finally:
            for abandoned in files.drafts_of(path):
                shutil.rmtree(abandoned, ignore_errors=True)

    files.write_on_first(path, finish, comm, comm.rank == 0)


class _Chunks(dcp.DefaultSavePlanner):
    """The tensors that this worker is to write."""

    def __init__(self, group: Communicator) -> None:
        super().__init__()
        self._group, self._part, self._keys = group, group.rank, set[str]()
        self._items: dict[MetadataIndex, tuple[dcp.WriteItem, Tensor]] = {}

    def set_aside(self, state: Any, path: joining.Path = (), is_own: bool = False) -> Any:
        """Note the tensors that this worker must write, and return ``state`` with references in place of tensors."""

        def change(node: Any, at: joining.Path) -> Any:
            if isinstance(node, joining.Own):
                # The stages that share a tied weight each have an entry for it, and the first one's counts.
                lists = self._group.all_gather_object("the entries of a checkpoint", list(node))[: self._part]
                own = {key: each for key, each in node.items() if not any(key in earlier for earlier in lists)}
                return joining.Own(self.set_aside(own, at, is_own=True))
            if isinstance(node, joining.Held):
                return self._add(node.tensor, at, node.holder)
            holder = self._part if is_own else 0
            return self._add(node, at, holder) if node.layout == torch.strided and not node.is_quantized else node

        return joining.mapped(state, change, joining.Own | joining.Held | Tensor, path)

    def write(self, folder: Path) -> list[dict[str, Any]]:
        writer = dcp.FileSystemWriter(folder)
        plan = writer.prepare_local_plan(dcp.SavePlan([item for item, _ in self._items.values()]))
        plan = writer.prepare_global_plan([replace(plan, items=[])] * self._part + [plan])[-1]
        return [self._describe(result) for result in writer.write_data(plan, self).wait()]

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._items[write_item.index][1]

    def _add(self, tensor: Tensor, path: joining.Path, holder: int) -> str:
        key = ".".join(map(str, path))
        while key in self._keys:
            key += "'"
        self._keys.add(key)
        tensor = joining.settled(tensor) if isinstance(tensor, DTensor) else tensor.detach()
        spec, local = spec_of(tensor), local_of(tensor).detach()
        if holder == self._part or (spec.dim is not None and local.numel()):
            starts = torch.Size(spec.start if dim == spec.dim else 0 for dim in range(local.dim()))
            chunk = dcp.ChunkStorageMetadata(starts, local.shape)
            data = TensorWriteData(chunk, TensorProperties(local.dtype), torch.Size(spec.shape))
            index = MetadataIndex(key, starts)
            self._items[index] = dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data), local
        return REFERENCE + key

    def _describe(self, result: WriteResult) -> dict[str, Any]:
        data, place = self._items[result.index][0].tensor_data, result.storage_data
        assert data is not None
        whole = {"key": result.index.fqn, "shape": list(data.size), "dtype": wire.dtype_name(data.properties.dtype)}
        box = {"starts": list(data.chunk.offsets), "sizes": list(data.chunk.sizes)}
        return whole | box | {"file": place.relative_path, "offset": place.offset, "length": place.length}


def _tensors_of(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for chunk in chunks:
        whole = {"shape": chunk.pop("shape"), "dtype": chunk.pop("dtype"), "chunks": []}
        tensors.setdefault(chunk.pop("key"), whole)["chunks"].append(chunk)
    return tensors


def _write_torchs_index(folder: Path, tensors: dict[str, Any]) -> None:
    """Write torch's ``.metadata`` file, which only torch's own tools read."""
    entries: dict[str, Any] = {
        key: dcp.TensorStorageMetadata(
            TensorProperties(wire.named_dtype(tensor["dtype"])),
            torch.Size(tensor["shape"]),
            [
                dcp.ChunkStorageMetadata(torch.Size(each["starts"]), torch.Size(each["sizes"]))
                for each in tensor["chunks"]
            ],
        )
        for key, tensor in tensors.items()
    }
    results = [
        WriteResult(
            MetadataIndex(key, each["starts"]),
            each["length"],
            _StorageInfo(each["file"], each["offset"], each["length"]),
        )
        for key, tensor in tensors.items()
        for each in tensor["chunks"]
    ]
    dcp.FileSystemWriter(folder).finish(dcp.Metadata(entries), [results])


def _put_in_place(draft: Path, path: Path) -> None:
    if path.is_dir() and not (path / INDEX).is_file() and any(path.iterdir()):
        raise CheckpointError("it is a folder with other files in it")
    if path.is_symlink() or path.is_file():
        path.unlink()
    elif path.is_dir():
        path.rename(files.new_draft(path))
    draft.rename(path)
