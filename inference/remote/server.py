"""Which model a server is asked for, and which engine runs it. Its list of models tells both."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from anyio.from_thread import start_blocking_portal
from pydantic import BaseModel, ValidationError

from ...processors.core.task import Task
from ...utils.errors import InputError
from .endpoint import Address, Endpoint, Failed, Refused, ServerError

_LIST_SECONDS, _LIST_TRIES = 30, 3
_MOST_NAMES = 20  # In a message.


class Engine(StrEnum):
    """Each takes fields beyond OpenAI's. Any other server gets only OpenAI's."""

    polyvlm = "polyvlm"
    vllm = "vLLM"
    llama_cpp = "llama.cpp"
    ollama = "Ollama"
    other = "an OpenAI-compatible server"


_OWNERS = {"polyvlm": Engine.polyvlm, "vllm": Engine.vllm, "llamacpp": Engine.llama_cpp, "library": Engine.ollama}


class _Model(BaseModel):
    id: str
    owned_by: str | None = None
    aliases: list[str] | None = None
    task: Any = None
    # What the engines say of a model's files.
    created: Any = None
    root: Any = None
    meta: Any = None
    checksum: Any = None


class _Models(BaseModel):
    data: list[_Model] | None  # Ollama has null when it has none.


@dataclass(frozen=True)
class Server:
    address: Address
    timeout: float
    model: str
    engine: Engine = Engine.other
    task: Task | None = None  # The one that `polyvlm serve` has.
    identity: object = None  # It changes when the server gets another model under this name, as far as that shows.

    @classmethod
    def connect(cls, address: Address, model_name: str | None, timeout: float) -> "Server":
        """A server that is down, a wrong key and a wrong name are refused here, before any work."""
        with start_blocking_portal() as portal:
            models = portal.call(_list_models, address, min(timeout, _LIST_SECONDS))
        engines = (_OWNERS[model.owned_by] for model in models if model.owned_by in _OWNERS)
        engine = next(engines, Engine.other)
        if model_name is None:
            # polyvlm lists an adapter before its base.
            found = models[:1] if len(models) == 1 or engine == Engine.polyvlm else []
        else:
            found = [m for m in models if model_name in (m.id, m.id.removesuffix(":latest"), *(m.aliases or ()))]
        # A hosted service may take names that it does not list, and answers 404 to a wrong one.
        if not found and models and (model_name is None or engine != Engine.other):
            names = ", ".join(model.id for model in models[:_MOST_NAMES]) + ", ..." * (len(models) > _MOST_NAMES)
            problem = "has several models" if model_name is None else f"has no model {model_name!r}"
            raise InputError(f"{address.name} {problem}. Pass `--model-name` with one of these: {names}.")
        if not found:
            return cls(address, timeout, model_name or "default")
        model = found[0]
        return cls(address, timeout, model.id, engine, _task_of(model, engine), _identity_of(model, engine))


async def _list_models(address: Address, timeout: float) -> list[_Model]:
    """Not every server has a list."""
    async with Endpoint(address, timeout) as endpoint:
        try:
            return (await endpoint.request("/models", None, _Models.model_validate_json, _LIST_TRIES)).data or []
        except (Refused, ValidationError):
            return []
        except Failed as error:
            raise ServerError(f"{address.name} does not list its models: {error}") from None


def _task_of(model: _Model, engine: Engine) -> Task | None:
    try:
        return Task(**model.task) if engine == Engine.polyvlm and model.task else None
    except TypeError:
        raise InputError("this version cannot read the server's task. Install the server's version.") from None


def _identity_of(model: _Model, engine: Engine) -> object:
    """Only Ollama's `created` is the time of the model's files."""
    sizes = [model.meta.get(key) for key in ("n_params", "size")] if isinstance(model.meta, dict) else None
    return [model.root, model.checksum, sizes, model.created if engine == Engine.ollama else None]
