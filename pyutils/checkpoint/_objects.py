"""The kinds of object that a `Checkpointer` takes. Each captures, loads and undoes its state."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import data

from pyutils._core import optimizers, torch_compat
from pyutils._core.checks import abbreviate
from pyutils._core.memory import is_oom_error
from pyutils._core.nested import KeyPath, leaves_by_path, map_by_path
from pyutils._core.random_state import get_random_state, set_random_state
from pyutils._core.ranks import get_world_size
from pyutils._core.secrets import with_live_secrets, without_secrets
from pyutils._core.sharding import full_tensor, is_dtensor, sharded_modules
from pyutils._core.state_dicts import load_state
from pyutils._core.warnings import warn
from pyutils._core.wrappers import match_names, strip_inner_wrappers, unwrap
from pyutils.checkpoint._format import Reader, Record
from pyutils.checkpoint._gradients import PendingGradients
from pyutils.checkpoint._tensors import digests, is_dense, sharded_tensors, snapshot, tied_names

Undo = Callable[[], None]
# What `Stateful.live_state` gives for an object that cannot give its state yet.
NO_STATE: Any = object()

_GRADIENTS = "pending_gradients"
_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def wrap(objects: Mapping[str, Any]) -> dict[str, "Stateful"]:
    """Return each object that is not None in the class of its kind."""
    if not isinstance(objects, Mapping):
        raise TypeError(f"objects must map names to objects, got a {type(objects).__name__}")
    models = {name: unwrap(item) for name, item in objects.items() if isinstance(item, nn.Module)}
    wrapped: dict[str, Stateful] = {}
    for name, item in objects.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in objects must be strings, got {name!r}")
        if name in models:
            wrapped[name] = Model(name, models[name])
        elif isinstance(item, data.DataLoader):
            wrapped[name] = Loader(name, item)
        # Asked of the class, because some dicts answer every attribute with an item or with None.
        elif isinstance(item, MutableMapping) and not _has_state(type(item)):
            wrapped[name] = PlainDict(name, item)
        elif _has_state(item) and hasattr(item, "param_groups"):
            wrapped[name] = Optim(name, item, models)
        elif _has_state(item):
            wrapped[name] = Stateful(name, item)
        elif item is not None:
            raise _stateless(name, item, "put it in a dict")
    return wrapped


class Stateful:
    """Anything with ``state_dict`` and ``load_state_dict``."""

    def __init__(self, name: str, item: Any) -> None:
        self.name, self.item = name, item

    def state(self) -> Any:
        """Return what is saved. It shares its tensors with the object."""
        return self.item.state_dict()

    def annotate(self, record: Record) -> None:
        """Add what a restore needs beside the state, which is already in ``record``."""

    def parameters(self) -> Iterator[Tensor]:
        return iter(())

    def has_unreduced_gradients(self) -> bool:
        """Return whether gradients are pending in a form that cannot be saved."""
        return False

    def live_state(self) -> Any:
        """Return the state before a restore. An object that has none yet can still take one."""
        try:
            return self.state()
        except Exception as error:
            if is_oom_error(error):
                raise
            return NO_STATE

    def prepare(self, saved: Reader, live: Any) -> dict[KeyPath, Tensor]:
        """Complete this rank's saved state, and return the live tensor to shard each path like."""
        tensors = leaves_by_path(live, (self.name,))
        return {path: value for path, value in tensors if isinstance(value, Tensor)}

    def backup(self, saved: Reader, live: Any) -> Undo:
        """Return what undoes `load`."""
        if live is NO_STATE:
            return _backup_attributes(self.item)
        return functools.partial(self._load_state, snapshot(live))

    def load(self, saved: Reader, live: Any) -> None:
        if saved.is_resized and hasattr(self.item, "load_rank_states"):
            self.item.load_rank_states([snapshot(r.objects[self.name]) for r in saved.records])
        elif saved.is_resized and self._is_data():
            raise ValueError(
                f"its place in the data was saved by {saved.manifest.world_size} ranks, and does "
                f"not carry over to {saved.ranks.size}. Restore on as many ranks, or leave it out "
                "of objects to start its data again."
            )
        else:
            self._load_state(saved.own.objects[self.name])

    def _load_state(self, state: Any) -> None:
        self.item.load_state_dict(state)

    def _is_data(self) -> bool:
        is_stream = isinstance(self.item, Iterable) or hasattr(self.item, "__next__")
        return is_stream and not isinstance(self.item, Mapping)


class PlainDict(Stateful):
    """A dict of values, which is restored in place. Its credentials stay out of the file."""

    def __init__(self, name: str, item: Any) -> None:
        super().__init__(name, item)
        self.state()

    def state(self) -> Any:
        for path, value in leaves_by_path(self.item):
            if _has_state(type(value)):
                place = "".join(f"[{key!r}]" for key in (self.name, *path))
                raise TypeError(
                    f"objects{place} is a {type(value).__name__}, which restoring a dict would "
                    "replace with a copy: give it a name of its own in objects"
                )
        return without_secrets(dict(self.item))

    def backup(self, saved: Reader, live: Any) -> Undo:
        return functools.partial(self._load_state, snapshot(dict(self.item)))

    @torch.no_grad()
    def _load_state(self, state: Any) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"a dict cannot take the saved {type(state).__name__}")
        live = dict(leaves_by_path(self.item))

        def place(path: KeyPath, value: Any) -> Any:
            old = live.get(path)
            if not (isinstance(old, Tensor) and isinstance(value, Tensor)):
                return value
            # An optimizer may hold a trained tensor. Any other may be a view of someone's data.
            if old.requires_grad and old.is_leaf and old.shape == value.shape:
                return old.copy_(value)
            return value.to(old.device)

        restored = with_live_secrets(map_by_path(place, dict(state)), dict(self.item))
        self.item.clear()
        self.item.update(restored)


class Model(Stateful):
    """A module. Frozen parameters that are left out are known by their digests.

    A teacher's update through ``.data`` leaves no other trace. Sharded parameters are gathered to
    hash them, so under FSDP2 the methods that take digests are collectives.
    """

    def annotate(self, record: Record) -> None:
        state = record.objects[self.name]
        if sharded_tensors(state):  # Shard files do not show which weights are tied.
            record.ties[self.name] = tied_names(state)
        if get_world_size() > 1:  # These may differ between replicas.
            buffers = dict(self.item.named_buffers(remove_duplicate=False))
            record.buffers[self.name] = list(match_names(buffers, state))

    def parameters(self) -> Iterator[Tensor]:
        return self.item.parameters()

    def has_unreduced_gradients(self) -> bool:
        return any(map(torch_compat.holds_unreduced_gradients, sharded_modules(self.item)))

    def frozen_digests(self, state: Mapping[str, Any], among: Collection[str]) -> dict[str, str]:
        """Return the digests of the parameters ``among`` those in ``state`` that are frozen."""
        parameters = dict(self.item.named_parameters(remove_duplicate=False))
        matches = match_names(parameters, state.keys() & among)
        frozen = [n for n in state if n in matches and not parameters[matches[n]].requires_grad]
        return _digests({name: state[name] for name in frozen})

    def leave_out_frozen(self, record: Record, at_first: Mapping[str, str]) -> None:
        """Drop the frozen parameters whose digest is still that in ``at_first``."""
        now = self.frozen_digests(record.objects[self.name], at_first)
        if same := {key: digest for key, digest in now.items() if digest == at_first[key]}:
            record.objects[self.name] = _without(record.objects[self.name], same)
            record.frozen[self.name] = same

    def changed_frozen(self, saved: Reader, live: Any) -> list[str]:
        """Return the names of the parameters that were left out with other values."""
        found = _digests(dict(sorted(self._left_out(saved, live).items())))
        left_out = saved.own.frozen.get(self.name, {})
        return [name for name, digest in left_out.items() if found.get(name) != digest]

    def check_frozen(self, changed: list[str]) -> None:
        if changed:
            raise ValueError(
                f"it was saved with frozen=False, and the frozen parameters {abbreviate(changed)} "
                "now differ from those that it left out. Load the same pretrained weights, in the "
                "same dtype, before restoring."
            )

    def backup(self, saved: Reader, live: Any) -> Undo:
        if live is NO_STATE:
            return _backup_attributes(self.item)
        frozen = match_names(live, saved.own.frozen.get(self.name, ())).values()
        state = snapshot(_without(live, frozen))
        state.update({name: live[name] for name in frozen})
        return functools.partial(self._load_state, state)

    def load(self, saved: Reader, live: Any) -> None:
        state = saved.own.objects[self.name]
        if left_out := self._left_out(saved, live):
            state.update(left_out)
        self._load_state(state)

    def _load_state(self, state: Any) -> None:
        load_state(self.item, state, strict=True, source="the checkpoint")

    def _left_out(self, saved: Reader, live: Any) -> dict[str, Any]:
        names = saved.own.frozen.get(self.name, ())
        matches = {} if live is NO_STATE or not names else match_names(live, names)
        return {name: live[found] for name, found in matches.items()}


class Optim(Stateful):
    """An optimizer, with the gradients that it has yet to apply.

    Its parameters are known by their names in ``models``, so their order does not matter.
    """

    def __init__(self, name: str, item: Any, models: Mapping[str, nn.Module]) -> None:
        super().__init__(name, item)
        self._models = models
        self.gradients = PendingGradients(item)

    def state(self) -> Any:
        is_zero = optimizers.is_zero(self.item)
        return optimizers.partition_state(self.item) if is_zero else self.item.state_dict()

    def annotate(self, record: Record) -> None:
        if gradients := self.gradients.find():
            record.objects[self.name] = {**record.objects[self.name], _GRADIENTS: gradients}
        if shapes := optimizers.shapes_to_record(self.item):
            record.shapes[self.name] = shapes
        if optimizers.is_zero(self.item):
            record.partitioned.append(self.name)
        if self._models:
            names = self._names()
            record.parameters[self.name] = [names.get(param) for param in self.parameters()]

    def parameters(self) -> Iterator[Tensor]:
        return optimizers.parameters(self.item)

    def has_unreduced_gradients(self) -> bool:
        sharded = sharded_tensors(self.gradients.find()).values()
        return any(place.is_partial() for gradient in sharded for place in gradient.placements)

    def prepare(self, saved: Reader, live: Any) -> dict[KeyPath, Tensor]:
        state, params = saved.own.objects[self.name], list(self.parameters())
        is_same_partition = optimizers.is_zero(self.item) and not saved.is_resized
        if self.name in saved.own.partitioned and not is_same_partition:
            parts = (record.objects[self.name]["state"] for record in saved.records)
            state["state"] = snapshot({key: value for part in parts for key, value in part.items()})
        if _GRADIENTS in state and (saved.is_resized or any(map(is_dtensor, params))):
            # Under `no_sync` each rank had its own, of which DDP would have taken the mean.
            each = [record.objects[self.name].get(_GRADIENTS, {}) for record in saved.records]
            for index, gradient in state[_GRADIENTS].items():
                if gradient is not None:
                    others = (own[index] for own in each if index in own)
                    wide = torch.promote_types(gradient.dtype, torch.float64)
                    total = functools.reduce(torch.add, (other.to(wide) for other in others))
                    state[_GRADIENTS][index] = (total / len(each)).to(gradient.dtype)
        order = self._order(saved)
        like = {} if order else super().prepare(saved, live)
        # A new optimizer has no state yet. It would make it like the parameter.
        for index, param in zip(order or range(len(params)), params, strict=True):
            like[self.name, "state", index] = like[self.name, _GRADIENTS, index] = param
        return like

    def backup(self, saved: Reader, live: Any) -> Undo:
        gradients = [(param, param.grad) for param in self.parameters()]
        is_torchs = getattr(type(self.item), "load_state_dict", None) is Optimizer.load_state_dict
        if is_torchs or optimizers.is_zero(self.item) or live is NO_STATE:
            undo_state = optimizers.undo_by_reference(self.item)
        else:
            undo_state = super().backup(saved, live)

        def undo() -> None:
            undo_state()
            for param, gradient in gradients:
                param.grad = gradient

        return undo

    def load(self, saved: Reader, live: Any) -> None:
        state = dict(saved.own.objects[self.name])
        gradients, shapes = state.pop(_GRADIENTS, {}), saved.own.shapes.get(self.name)
        if order := self._order(saved):
            state, shapes = optimizers.reorder(state, order), shapes and [shapes[i] for i in order]
            gradients = {new: gradients[old] for new, old in enumerate(order) if old in gradients}
        optimizers.load_optimizer(self.item, state, shapes)
        self.gradients.replace(gradients)

    def _load_state(self, state: Any) -> None:
        optimizers.load_optimizer(self.item, state)

    def _names(self) -> dict[Tensor, tuple[str, str]]:
        return {
            param: (name, strip_inner_wrappers(key))
            for name, model in sorted(self._models.items())
            for key, param in model.named_parameters()
        }

    def _order(self, saved: Reader) -> list[int] | None:
        if (recorded := saved.own.parameters.get(self.name)) is None:
            return None
        names = self._names()
        known = set(names.values())  # A model may be left out of a restore.
        old = [name if name in known else None for name in recorded]
        new = [names.get(param) for param in self.parameters()]
        return optimizers.match_parameters(self.item, saved.own.objects[self.name], old, new)


class Loader(Stateful):
    """torchdata's ``StatefulDataLoader``, alone or inside accelerate's loader."""

    def __init__(self, name: str, item: Any) -> None:
        super().__init__(name, item)
        self._is_accelerates = "use_stateful_dataloader" in vars(item)
        # accelerate's has the two methods whether or not the one inside it does.
        self._inner = item.base_dataloader if self._is_accelerates else item
        if not _has_state(self._inner):
            raise _stateless(name, item, "use torchdata's StatefulDataLoader")

    def annotate(self, record: Record) -> None:
        record.generators[self.name] = _generator_state(self.item.generator)
        shuffler = self._shuffler()
        notes = {"generator": _generator_state(getattr(shuffler, "generator", None))}
        if self._is_accelerates:
            notes |= {"seed": getattr(shuffler, "initial_seed", None), "epoch": self.item.iteration}
            if (
                self.item.end_of_dataloader
                and self.item.gradient_state.active_dataloader is self.item
            ):
                # It reads ahead, but the loop is still at the last batch. It resumes with an empty
                # pass, which accelerate does not count.
                state = record.objects[self.name]
                record.objects[self.name] = {**state, torch_compat.STATE_FINISHED: False}
                notes["epoch"] = self.item.iteration + 1
        record.samplers[self.name] = notes

    def live_state(self) -> Any:
        # torchdata's only keeps a state for its next iterator, and asking would start its workers.
        return NO_STATE if hasattr(self.item, "next_iter_state") else super().live_state()

    def backup(self, saved: Reader, live: Any) -> Undo:
        undo_attributes = _backup_attributes(self.item, self._inner, self._shuffler())
        undo_state = super().backup(saved, live)

        def undo() -> None:
            undo_state()
            undo_attributes()

        return undo

    def load(self, saved: Reader, live: Any) -> None:
        state, notes = saved.own.objects[self.name], saved.own.samplers.get(self.name, {})
        loader, shuffler = self._inner, self._shuffler()
        progress = torch_compat.loader_progress(state)
        if self._is_accelerates:
            self.item.iteration = notes.get("epoch", self.item.iteration)
        if saved.is_resized and not (progress or isinstance(loader.dataset, data.IterableDataset)):
            return  # Between two epochs there is no place to carry over.
        super().load(saved, live)
        if notes.get("seed") is not None and hasattr(shuffler, "initial_seed"):
            shuffler.initial_seed = notes["seed"]
        elif shuffler is not None and 0 < progress < len(loader):
            raise ValueError(
                f"it was saved in mid-epoch, but its {type(shuffler).__name__} would draw a new "
                "order, which repeats some samples and skips others. Leave the loader out of "
                "objects to start its epoch again. These can resume: StatefulDataLoader with "
                "shuffle=True or a DistributedSampler, and accelerate's use_seedable_sampler=True."
            )
        if self._is_accelerates:
            self.item.dl_state_dict = state
        if loader.persistent_workers and not hasattr(loader.dataset, "state_dict"):
            warn(
                f"The persistent workers of {self.name!r} start with a new random state, so any "
                "random transforms will differ from those of an unbroken run."
            )
        generators = [
            (loader.generator, saved.own.generators.get(self.name)),
            (getattr(shuffler, "generator", None), notes.get("generator")),
        ]
        is_used_up = shuffler is not None and progress == len(loader)
        _hide_draws_of_next_iterator(loader, generators, is_used_up)

    def _shuffler(self) -> Any:
        """Return the sampler if it draws its order at random and has no state to show for it."""
        sampler = self._inner.batch_sampler
        sampler = self._inner.sampler if sampler is None else sampler
        while not (sampler is None or isinstance(sampler, _SHUFFLERS)):
            sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
        return None if _has_state(sampler) else sampler


def _hide_draws_of_next_iterator(loader: Any, generators: list[Any], is_used_up: bool) -> None:
    """Making an iterator draws a seed, which the interrupted run had done before it saved.

    Drawing again would shift every later dropout mask. The iterator cannot simply be made now,
    because the caller has yet to call ``sampler.set_epoch``.
    """

    def make_iterator_once() -> Any:
        delattr(loader, torch_compat.MAKE_ITERATOR)
        random_state = get_random_state()
        try:
            iterator = getattr(loader, torch_compat.MAKE_ITERATOR)()
            is_finished = getattr(iterator, torch_compat.ITERATOR_FINISHED, False)
            if is_finished or is_used_up:
                # Else a sampler with no state draws when it is wound forward, and
                # StatefulDistributedSampler applies this position to the next epoch.
                next(iterator, None)
                setattr(iterator, torch_compat.ITERATOR_FINISHED, is_finished)
            return iterator
        finally:
            set_random_state(random_state)
            for generator, state in generators:
                if generator is not None and state is not None:
                    generator.set_state(state)

    setattr(loader, torch_compat.MAKE_ITERATOR, make_iterator_once)


def _generator_state(generator: torch.Generator | None) -> Any:
    return None if generator is None else generator.get_state()


def _backup_attributes(*items: object) -> Undo:
    before = [(vars(item), dict(vars(item))) for item in items if hasattr(item, "__dict__")]

    def undo() -> None:
        for attributes, values in before:
            attributes.clear()
            attributes.update(values)

    return undo


def _has_state(item: object) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def _stateless(name: str, item: object, hint: str) -> TypeError:
    return TypeError(
        f"objects[{name!r}] needs state_dict and load_state_dict, "
        f"which a {type(item).__name__} lacks; {hint}"
    )


def _without(state: Any, names: Iterable[str]) -> Any:
    """Return a state dict less some names, with its layers' versions."""
    result = copy.copy(state)
    for name in names:
        del result[name]
    return result


@torch.no_grad()
def _digests(values: Mapping[str, Any]) -> dict[str, str]:
    def gather(value: Any) -> Any:
        return full_tensor(value) if is_dtensor(value) and not value.is_meta else value

    gathered = ((name, gather(value)) for name, value in values.items())
    return digests((name, value) for name, value in gathered if is_dense(value))
