"""What the program says to people: errors, notices and figures, each as a template and its values."""

from openllm.messages.errors import UsageError, UserError, explain, first_line
from openllm.messages.message import Message, sentences
from openllm.messages.notices import caveat, tell, wait, warn

__all__ = ["Message", "UsageError", "UserError", "caveat", "explain", "first_line", "sentences", "tell", "wait", "warn"]
