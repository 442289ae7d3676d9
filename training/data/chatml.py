"""The template of `chat_template: chatml`. Tools and calls are JSON between tags."""

from zerolab.training.contract.records import ChatTemplate

_TEXT = r"""{%- if tools -%}
  {{- '<|im_start|>system\n<tools>\n' -}}
  {%- for tool in tools -%}{{- tool | tojson + '\n' -}}{%- endfor -%}
  {{- '</tools><|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {{- '<|im_start|>' + message.role + '\n' + (message.content or '') -}}
  {%- for call in message.tool_calls or [] -%}
    {{- '\n' if message.content or not loop.first else '' -}}
    {{- '<tool_call>\n' -}}
    {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson -}}
    {{- '\n</tool_call>' -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}"""

TEMPLATE = ChatTemplate(text=_TEXT, tokens=("<|im_start|>", "<|im_end|>"))
