"""DeepSeek-V4's chat format as a Jinja template. The checkpoint has none."""

import json

from ...configs.deepseek_v4 import IMAGE_MARKER

# ruff: noqa: RUF001 (the tokens are spelled with full-width bars)

# The model was trained on these texts, so they are part of the format, byte for byte.
_TOOLS_OPENING = (
    "\n\n"
    "## Tools\n\n"
    "You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "
    '"<｜DSML｜tool_calls>" block like the following:\n\n'
    "<｜DSML｜tool_calls>\n"
    '<｜DSML｜invoke name="$TOOL_NAME">\n'
    '<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>\n'
    "...\n"
    "</｜DSML｜invoke>\n"
    '<｜DSML｜invoke name="$TOOL_NAME2">\n'
    "...\n"
    "</｜DSML｜invoke>\n"
    "</｜DSML｜tool_calls>\n\n"
    'String parameters should be specified as is and set `string="true"`. For all other types (numbers, '
    'booleans, arrays, objects), pass the value in JSON format and set `string="false"`.\n\n'
    "If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside "
    "<think>...</think> BEFORE any tool calls or final response.\n\n"
    "Otherwise, output directly after </think> with tool calls or final response.\n\n"
    "### Available Tool Schemas\n\n"
)
_TOOLS_CLOSING = (
    "\n\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n"
)
_RESPONSE_FORMAT = "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
_HIGH_EFFORT = (
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root "
    "cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial "
    "scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, considered "
    "alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.\n\n"
)
_MAX_EFFORT = (
    "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively "
    "decompose the problem into its most fundamental components, trace every causal chain to its root, and "
    "resolve the underlying cause rather than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from multiple angles and are "
    "certain that no assumption remains unchecked and no error remains undiscovered.\n\n"
)
_CONSTANTS = {
    "image_marker": IMAGE_MARKER,
    "tools_opening": _TOOLS_OPENING,
    "tools_closing": _TOOLS_CLOSING,
    "format_opening": _RESPONSE_FORMAT,
    "efforts": {"low": "", "high": _HIGH_EFFORT, "max": _MAX_EFFORT},
}

_RULES = r"""
{%- macro text_of(message) -%}
    {%- if message.content is string -%}
        {{- message.content -}}
    {%- else -%}
        {%- for part in message.content or [] -%}
            {{- "" if loop.first else "\n\n" -}}
            {%- if part.type == "text" -%}
                {{- part.text -}}
            {%- elif part.type in ("image", "image_url") -%}
                {{- image_marker -}}
            {%- else -%}
                {{- raise_exception("this model takes no " ~ part.type) -}}
            {%- endif -%}
        {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}

{%- macro instructions(message, further_tools) -%}
    {{- text_of(message) -}}
    {%- for tool in (message.tools or []) + further_tools -%}
        {{- tools_opening if loop.first else "\n" -}}
        {{- (tool.function or tool) | tojson -}}
        {{- tools_closing if loop.last else "" -}}
    {%- endfor -%}
    {{- format_opening ~ message.response_format | tojson if message.response_format else "" -}}
{%- endmacro -%}

{%- macro invocation(function) -%}
    {%- set arguments = function.arguments or {} -%}
    {{- '<｜DSML｜invoke name="' ~ function.name ~ '">\n' -}}
    {%- for name, value in (arguments if arguments is mapping else {"arguments": arguments}).items() -%}
        {{- "" if loop.first else "\n" -}}
        {{- '<｜DSML｜parameter name="' ~ name ~ '" string="' ~ (value is string) | tojson ~ '">' -}}
        {{- (value if value is string else value | tojson) ~ "</｜DSML｜parameter>" -}}
    {%- endfor -%}
    {{- "\n</｜DSML｜invoke>\n" -}}
{%- endmacro -%}

{#- Tool results take each other's places, so that they stand in the order of the calls. -#}
{%- macro user_turn(members, call_ids) -%}
    {%- set results = namespace(ranked=[], shown=0) -%}
    {%- for member in members if member.role == "tool" -%}
        {%- set id = member.tool_call_id or "" -%}
        {%- set rank = call_ids.index(id) if id and id in call_ids else 0 -%}
        {%- set results.ranked = results.ranked + [{"rank": rank, "text": text_of(member)}] -%}
    {%- endfor -%}
    {%- set ordered = results.ranked | sort(attribute="rank") -%}
    {%- for member in members -%}
        {{- "" if loop.first else "\n\n" -}}
        {%- if member.role == "tool" -%}
            {{- "<tool_result>" ~ ordered[results.shown].text ~ "</tool_result>" -}}
            {%- set results.shown = results.shown + 1 -%}
        {%- else -%}
            {{- text_of(member) -}}
        {%- endif -%}
    {%- endfor -%}
{%- endmacro -%}

{%- macro reply(message, thinks, shows_reasoning) -%}
    {%- set text = text_of(message) -%}
    {%- set reasoning = message.reasoning_content or "" -%}
    {%- if thinks and not reasoning and "</think>" in text -%}
        {%- set reasoning, text = text.removeprefix("<think>").split("</think>", 1) -%}
    {%- endif -%}
    {{- (reasoning ~ "</think>" if shows_reasoning else "") ~ text -}}
    {%- for call in message.tool_calls or [] -%}
        {{- "\n\n<｜DSML｜tool_calls>\n" if loop.first else "" -}}
        {{- invocation(call.function or call) -}}
        {{- "</｜DSML｜tool_calls>" if loop.last else "" -}}
    {%- endfor -%}
    {{- "<｜end▁of▁sentence｜>" -}}
{%- endmacro -%}

{%- set mode = thinking_mode or ("thinking" if enable_thinking or thinking else "chat") -%}
{%- set thinks = mode == "thinking" -%}
{%- if mode not in ("chat", "thinking") -%}
    {{- raise_exception("`thinking_mode` is 'chat' or 'thinking', not '" ~ mode ~ "'") -}}
{%- elif enable_thinking is boolean and enable_thinking != thinks -%}
    {{- raise_exception("`enable_thinking` contradicts `thinking_mode`") -}}
{%- elif (reasoning_effort or "low") not in efforts -%}
    {{- raise_exception("`reasoning_effort` is 'low', 'high' or 'max', not '" ~ reasoning_effort ~ "'") -}}
{%- endif -%}
{%- set keeps_all = drop_thinking is false or tools or messages | selectattr("tools") | list -%}

{#- Neighbouring user and tool messages form one turn. -#}
{%- set state = namespace(turns=[], last_question=-1, call_ids=[]) -%}
{%- for message in ([{"role": "system"}] if tools and messages[0].role != "system" else []) + messages | list -%}
    {%- set role = "user" if message.role == "tool" else message.role -%}
    {%- if role not in ("system", "user", "developer", "latest_reminder", "assistant") -%}
        {{- raise_exception("there is no role '" ~ role ~ "'") -}}
    {%- elif message.task -%}
        {{- raise_exception("a message's `task` is not supported") -}}
    {%- elif role == "user" and state.turns and state.turns[-1].role == "user" -%}
        {%- set joined = dict(state.turns[-1], members=state.turns[-1].members + [message]) -%}
        {%- set state.turns = state.turns[:-1] + [joined] -%}
    {%- else -%}
        {%- set state.last_question = state.turns | length if role in ("user", "developer") else state.last_question -%}
        {%- set state.turns = state.turns + [{"role": role, "members": [message], "place": state.turns | length}] -%}
    {%- endif -%}
{%- endfor -%}

{{- "<｜begin▁of▁sentence｜>" ~ (efforts[reasoning_effort or "low"] if thinks else "") -}}
{%- set forgets = thinks and not keeps_all -%}
{%- for turn in state.turns if not (forgets and turn.role == "developer" and turn.place < state.last_question) -%}
    {%- set message = turn.members[0] -%}
    {%- set reasons = thinks and (keeps_all or turn.place >= state.last_question) -%}
    {%- if turn.role == "system" -%}
        {{- instructions(message, tools | list if tools and loop.first else []) -}}
    {%- elif turn.role == "latest_reminder" -%}
        {{- "<｜latest_reminder｜>" ~ text_of(message) -}}
    {%- elif turn.role == "assistant" -%}
        {{- reply(message, thinks, reasons) -}}
        {%- if message.tool_calls -%}
            {%- set state.call_ids = message.tool_calls | map(attribute="id", default="") | list -%}
        {%- endif -%}
    {%- else -%}
        {{- "<｜User｜>" -}}
        {{- user_turn(turn.members, state.call_ids) if turn.role == "user" else instructions(message, []) -}}
        {%- if (add_generation_prompt if loop.last else loop.nextitem.role in ("assistant", "latest_reminder")) -%}
            {{- "<｜Assistant｜>" ~ ("<think>" if reasons else "</think>") -}}
        {%- endif -%}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt and state.turns[-1].role in ("assistant", "system") -%}
    {{- "<｜Assistant｜>" ~ ("<think>" if thinks else "</think>") -}}
{%- endif -%}
"""

CHAT_TEMPLATE = (
    "".join(f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}\n" for name, value in _CONSTANTS.items())
    + _RULES
)
