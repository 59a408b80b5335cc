import openai
import pytest

from ..serving.common import about, ask, png, serving
from ..serving.test_tools import HISTORY, PET, Pet
from .tiny import QUICK


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_a_call_about_an_image_of_low_detail_after_a_history_of_calls(stock_checkpoints, name):
    content = about(png())
    content[0]["image_url"]["detail"] = "low"
    messages = [*HISTORY[:-1], {"role": "user", "content": content}]
    with serving(stock_checkpoints(name).folder) as client:
        answer = ask(client, None, messages=messages, tools=[PET], tool_choice="required", max_tokens=200)
        with pytest.raises(openai.BadRequestError, match="cannot change this model's `do_rescale`"):
            ask(client, content, extra_body={"mm_processor_kwargs": {"do_rescale": True}})
    Pet.model_validate_json(answer.choices[0].message.tool_calls[0].function.arguments)
