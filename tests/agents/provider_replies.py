"""The stand-in provider's replies in each API's own form: whole, and as the events of a stream."""

import json
import uuid


def build(request, reply, charge):
    """The whole reply, its events (each with whether it is a word), and the ids that later requests will quote."""
    calls = [(_id("call_"), name, arguments) for name, arguments in reply.calls]
    signature = _id("sig_")
    form = {"chat": _completion, "responses": _response, "messages": _message}[request.api]
    whole, events = form(request, reply, charge, calls, signature)
    if reply.overloads_in_stream:
        events = [events[0], ({"type": "error", "error": _OVERLOADED}, False)]
    framed = [(_frame(event), is_word) for event, is_word in events]
    return whole, framed, [signature, *(call_id for call_id, _, _ in calls)]


_OVERLOADED = {"type": "overloaded_error", "code": "server_is_overloaded", "message": "Overloaded"}


def error(reply):
    kinds = {400: "invalid_request_error", 429: "rate_limit_error", 529: "overloaded_error"}
    inner = {"type": kinds.get(reply.status, "api_error"), "message": reply.text or "no"}
    return json.dumps({"type": "error", "error": inner}).encode()


def _frame(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _id(prefix):
    return prefix + uuid.uuid4().hex[:12]


def _words(text):
    """At most about 50 pieces."""
    words = text.split(" ") if text else []
    size = len(words) // 50 + 1
    return [" " * bool(start) + " ".join(words[start : start + size]) for start in range(0, len(words), size)]


def _arguments(reply, arguments):
    return json.dumps(arguments)[:-1] if reply.cut else json.dumps(arguments)


def _completion(request, reply, charge, calls, signature):
    calls = [
        {
            "index": n,
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": _arguments(reply, given)},
        }
        for n, (call_id, name, given) in enumerate(calls)
    ]
    head = {"id": _id("chatcmpl-"), "created": 1, "model": request.model}
    usage = {
        "prompt_tokens": charge.input,
        "completion_tokens": charge.output,
        "total_tokens": charge.tokens,
        "prompt_tokens_details": {"cached_tokens": charge.cache_read, "cache_write_tokens": charge.cache_write},
        "completion_tokens_details": {"reasoning_tokens": charge.reasoning},
    }
    finish = "length" if reply.cut else "tool_calls" if calls else "stop"
    message = {"role": "assistant", "content": reply.text or None} | ({"tool_calls": calls} if calls else {})
    choice = {"index": 0, "message": message, "finish_reason": finish}

    def chunk(delta, finish=None):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return head | {"object": "chat.completion.chunk", "choices": choices}

    events = [(chunk({"role": "assistant"}), False)]
    events += [(chunk({"content": word}), True) for word in _words(reply.text)]
    events += [(chunk({"tool_calls": [call]}), False) for call in calls]
    events.append((chunk({}, finish), False))
    if (request.body.get("stream_options") or {}).get("include_usage"):
        events.append((chunk({}) | {"choices": [], "usage": usage}, False))
    return head | {"object": "chat.completion", "choices": [choice], "usage": usage}, [*events, ("[DONE]", False)]


def _response(request, reply, charge, calls, signature):
    status = "incomplete" if reply.cut else "completed"
    output = [
        {"type": "function_call", "id": _id("fc_"), "call_id": call_id, "name": name, "status": status}
        | {"arguments": _arguments(reply, given)}
        for call_id, name, given in calls
    ]
    output += reply.items
    part = {"type": "output_text", "text": reply.text, "annotations": []}
    if reply.text:
        output.insert(
            0, {"type": "message", "id": _id("msg_"), "role": "assistant", "content": [part], "status": status}
        )
    head = {"id": _id("resp_"), "object": "response", "created_at": 1, "model": request.model, "tools": []}
    head |= {"tool_choice": "auto", "parallel_tool_calls": True}
    usage = {
        "input_tokens": charge.input,
        "output_tokens": charge.output,
        "total_tokens": charge.tokens,
        "input_tokens_details": {"cached_tokens": charge.cache_read, "cache_write_tokens": charge.cache_write},
        "output_tokens_details": {"reasoning_tokens": charge.reasoning},
    }
    whole = head | {"status": status, "output": output, "usage": usage}
    if reply.cut:
        whole["incomplete_details"] = {"reason": "max_output_tokens"}
    events = []

    def add(name, **fields):
        event = {"type": f"response.{name}", "sequence_number": len(events), **fields}
        events.append((event, name.endswith("text.delta")))

    add("created", response=head | {"status": "in_progress", "output": []})
    for index, item in enumerate(output):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            add("output_item.added", output_index=index, item=item | {"content": []})
            add("content_part.added", content_index=0, part=part | {"text": ""}, **place)
            for word in _words(reply.text):
                add("output_text.delta", content_index=0, delta=word, logprobs=[], **place)
            add("output_text.done", content_index=0, text=reply.text, logprobs=[], **place)
        elif item["type"] == "function_call":
            add("output_item.added", output_index=index, item=item | {"arguments": ""})
            add("function_call_arguments.delta", delta=item["arguments"], **place)
        add("output_item.done", output_index=index, item=item)
    add(status, response=whole)
    return whole, events


def _message(request, reply, charge, calls, signature):
    content = [{"type": "thinking", "thinking": "", "signature": signature}]
    content += [{"type": "text", "text": reply.text}] if reply.text else []
    content += [{"type": "tool_use", "id": call_id, "name": name, "input": given} for call_id, name, given in calls]
    usage = {
        "input_tokens": charge.input - charge.cache_read - charge.cache_write,
        "cache_read_input_tokens": charge.cache_read,
        "cache_creation_input_tokens": charge.cache_write,
        "output_tokens": charge.output,
    }
    stop = {"stop_reason": "max_tokens" if reply.cut else "tool_use" if calls else "end_turn", "stop_sequence": None}
    head = {"id": _id("msg_"), "type": "message", "role": "assistant", "model": request.model}
    events = []

    def add(name, is_word=False, **fields):
        events.append(({"type": name, **fields}, is_word))

    add("message_start", message=head | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}})
    for index, block in enumerate(content):
        if block["type"] == "thinking":
            empty, deltas = {"signature": ""}, [{"type": "signature_delta", "signature": signature}]
        elif block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": word} for word in _words(reply.text)]
        else:
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": _arguments(reply, block["input"])}]
        add("content_block_start", index=index, content_block=block | empty)
        for delta in deltas:
            add("content_block_delta", block["type"] == "text", index=index, delta=delta)
        add("content_block_stop", index=index)
    add("message_delta", delta=stop, usage=usage)
    add("message_stop")
    return head | stop | {"content": content, "usage": usage}, events
