"""The body of a chat completion request. Each parameter is honoured, or refused by name."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError
from pydantic_core import from_json
from xxhash import xxh3_128_hexdigest

from tapetum.chat.messages import Message
from tapetum.config.base import listed
from tapetum.data.pages import pages_of
from tapetum.data.references import MediaRef, read_options
from tapetum.endpoint.structured import ResponseFormat
from tapetum.errors import RowError, brief
from tapetum.interop.cells import present, without
from tapetum.interop.media import unwrap
from tapetum.interop.messages import chat_messages, read_turns, tool_schemas

Model = TypeVar("Model", bound=BaseModel)
MAX_BYTES = 64 * 2**20
MAX_IMAGES = 128
MAX_MESSAGES = 4096
MAX_CHOICES = 16
MAX_REQUIRED = 128
# By their first bytes: PNG, JPEG, GIF, WebP and BMP; then TIFF and PDF. Pillow hands some other formats to a program.
_DATA_URL = re.compile(r"data:[\w/+.=;-]{0,100};base64,(?:iVBOR|/9j/|R0lGOD|UklGR|Qk|(?P<paged>SUkq|TU0A|JVBER))")
_KEPT_BY_CLIENTS = ("parsed", "parsed_arguments", "provider_specific_fields")  # in a reply that is sent again
_NO_EFFECT = (
    "user", "metadata", "store", "service_tier", "safety_identifier", "verbosity",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
)  # fmt: skip
# These are taken only with the values that ask for nothing.
_NEUTRAL = {
    "frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0, "logit_bias": {},
    "top_logprobs": 0, "modalities": ["text"],
}  # fmt: skip


class Refusal(Exception):
    """It is answered in OpenAI's error form."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class NoRoom(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(message, "messages", code="context_length_exceeded")


class ToolName(BaseModel):
    name: str


class NamedTool(BaseModel):
    function: ToolName


class Parameters(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model: str = "policy"
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=32), BeforeValidator(listed)
    ] = []
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    logprobs: bool = False
    stream: bool = False
    stream_options: dict[str, bool | None] = {}
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: Annotated[str, Field(pattern=r"^[a-z]{1,16}$")] | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}


class Picture(NamedTuple):
    key: str  # a digest of what was sent
    reference: MediaRef


@dataclass(frozen=True)
class Chat:
    parameters: Parameters
    messages: list[Message]  # as a template takes them, but that an image's part has its `picture`
    tools: list[dict[str, Any]]
    required: tuple[str, ...] = ()  # the reply has to call one of these

    def limit(self, default: int) -> int:
        return self.parameters.max_completion_tokens or self.parameters.max_tokens or default


def read_body(body: bytes) -> dict[str, Any]:
    try:
        fields = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(f"The body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal("The body must be a JSON object")
    return present(fields)


def read_chat(fields: dict[str, Any]) -> Chat:
    parameters = _parameters(fields)
    try:
        messages = _messages(parameters.messages)
        tools = tool_schemas(parameters.tools)
    except RowError as error:
        raise Refusal(re.sub(r"\.[^.]*data\.ignore.*", "", str(error)), "messages") from None
    if len(tools) != len(parameters.tools):
        raise Refusal("tools: each must be a function with a name", "tools")
    return Chat(parameters, messages, [] if parameters.tool_choice == "none" else tools, _required(parameters, tools))


def _required(parameters: Parameters, tools: list[dict[str, Any]]) -> tuple[str, ...]:
    choice = parameters.tool_choice
    if choice in ("auto", "none"):
        return ()
    names = [tool["function"]["name"] for tool in tools]
    names = [name for name in names if isinstance(choice, str) or name == choice.function.name]
    if not names:
        raise Refusal("tool_choice asks for a call of a tool that is not among the tools", "tool_choice")
    if len(names) > MAX_REQUIRED or not all(re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) for name in names):
        raise Refusal(
            f"tool_choice can require one of {MAX_REQUIRED} tools, named by up to 64 letters, digits, dots, _ and -",
            "tool_choice",
        )
    return tuple(names)


def _parameters(fields: dict[str, Any]) -> Parameters:
    for name in fields.keys() - Parameters.model_fields.keys() - set(_NO_EFFECT):
        if fields[name] != _NEUTRAL.get(name):
            raise Refusal(f"{brief(name)} cannot be honoured. Leave it out.", brief(name), code="unsupported_parameter")
    return validated(Parameters, fields)


def validated(model: type[Model], fields: dict[str, Any]) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        raise Refusal(
            f"{fault['loc'][0]} cannot be honoured: {brief(fault['msg'], 300)}", str(fault["loc"][0])
        ) from None


def _messages(sent: list[Message]) -> list[Message]:
    turns = read_turns(sent)
    assert isinstance(turns, list)
    messages = chat_messages(list(map(_with_files_as_images, turns)), _KEPT_BY_CLIENTS)
    names: dict[str | None, str] = {}
    pictures = 0
    for message in messages:
        if message["role"] not in ("system", "user", "assistant", "tool"):
            raise RowError(f"there is no role {brief(message['role'])}")
        # Results are now in the order of their calls. Ids differ from run to run, and some templates show them.
        names |= {call.pop("id", None): call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and (name := names.get(message.pop("tool_call_id", None))):
            message.setdefault("name", name)
        content = []
        for part in message["content"]:
            pages = [] if part["type"] == "text" else _pictures(part)
            content += [{"type": "image", "picture": page} for page in pages] or [part]
            if (pictures := pictures + len(pages)) > MAX_IMAGES:
                raise RowError(f"a request may have {MAX_IMAGES} images and pages, and this has more")
        message["content"] = content
    return [without(message, "loss", "pieces") for message in messages]


def _with_files_as_images(message: Message) -> Message:
    """OpenAI's forms for a PDF."""

    def read(part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type") not in ("file", "input_file"):
            return part
        file = part.get("file", part)
        return {"type": "image", "image": file.get("file_data")} if isinstance(file, dict) else part

    content = message.get("content")
    return {**message, "content": list(map(read, content))} if isinstance(content, list) else message


def _pictures(part: dict[str, Any]) -> list[Picture]:
    url, beside = unwrap(part["cell"])
    if part["type"] != "image":
        raise RowError("a video cannot be sent. Send its frames as images")
    if not isinstance(url, str) or not (kind := _DATA_URL.match(url)):
        raise RowError(
            "an image must be a base64 data URL of a PNG, JPEG, GIF, WebP, BMP, TIFF or PDF file. "
            "Other URLs and paths are not opened"
        )
    options, unknown = read_options("image", beside | part.get("options", {}))
    if unknown:
        raise RowError(f"the image option {brief(unknown[0])} is unknown")
    reference = MediaRef("image", url, (), options)
    key = f"{url_key(url)}{sorted(options.items()) or ''}"
    return [
        Picture(f"{key}{page.page or ''}", page) for page in (pages_of(reference) if kind["paged"] else [reference])
    ]


def url_key(url: str) -> str:
    return xxh3_128_hexdigest(url.encode())
