"""Chat templates for `helpers.chat_tokenizer`. Between them they use what published ones do."""

import re

# It writes tools, documents, calls and parts, and marks the answers.
MARKED = """{{ bos_token }}
{%- if tools is not none %}<|start|>system
{{ tools | tojson(indent=2, sort_keys=true) }}<|end|>
{% endif %}
{%- for document in documents or [] %}<|start|>document
{{ document | tojson(separators=(",", ":"), ensure_ascii=true) }}<|end|>
{% endfor %}
{%- macro text(content) %}
    {%- if content is string %}{{ content }}{% else %}{% for part in content %}{{ part.text }}{% endfor %}{% endif %}
{%- endmacro %}
{%- for message in messages %}<|start|>{{ message.role }}
{% if message.role == "assistant" %}
        {%- generation %}
            {%- if message.reasoning_content and loop.last %}({{ message.reasoning_content }}){% endif %}
            {{- text(message.content) }}
            {%- for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>
        {%- endgeneration %}
    {%- else %}{{ text(message.content) }}<|end|>
    {%- endif %}
{{ "" }}
{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant
{{ opening }}{% endif %}"""

UNMARKED = re.sub(r"\{%- (end)?generation %\}", '{{- "" }}', MARKED).replace('{{- "" }}\n', '{{- "" -}}\n')

# It knows only strings, and ignores all else.
SIMPLE = (
    "{% for m in messages %}{{ '<|start|>' + m.role + '\\n' + m.content + '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
)
