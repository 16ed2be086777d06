"""A scripted model, in the streaming formats of Anthropic and OpenAI.

It has the agent write NOTE, then run COMMAND, and then says DONE.
"""

import json

import zstandard

NOTE, TEXT, DONE = "note.txt", "written by the agent", "All done."
COMMAND = "env > ran.txt && git add note.txt ran.txt && git commit -qm 'Add the note'"


class ModelServer:
    def __init__(self, origin, work, command=COMMAND):
        self.work, self.command = work, command
        self.bodies = []
        origin.routes |= {
            "/v1/messages": self._messages,
            "/v1/responses": self._responses,
            "/v1/chat/completions": self._chat,
        }

    def _read(self, handler):
        data = b"".join(handler.body())
        # Codex compresses its requests under a ChatGPT sign-in.
        if handler.headers.get("Content-Encoding") == "zstd":
            data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
        self.bodies.append(json.loads(data))
        return self.bodies[-1]

    def _messages(self, handler):
        body = self._read(handler)
        steps = [
            ("Write", {"file_path": str(self.work / NOTE), "content": f"{TEXT}\n"}),
            ("Bash", {"command": self.command}),
        ]
        step = json.dumps(body["messages"]).count('"type": "tool_result"')
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": DONE}
        if calling := body.get("tools") and step < len(steps):
            block = {"type": "tool_use", "id": f"toolu_{step}", "name": steps[step][0], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(steps[step][1])}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{step}", "type": "message", "role": "assistant", "model": body["model"]}
        _stream(
            handler,
            {"type": "message_start", "message": message | {"content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {
                "type": "message_delta",
                "delta": {"stop_reason": "tool_use" if calling else "end_turn"},
                "usage": usage,
            },
            {"type": "message_stop"},
        )

    def _responses(self, handler):
        body = self._read(handler)
        patch = f"apply_patch <<'END'\n*** Begin Patch\n*** Add File: {NOTE}\n+{TEXT}\n*** End Patch\nEND"
        steps = [patch, self.command]
        step = sum(item.get("type") == "function_call_output" for item in body["input"])
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": DONE}]}
        if step < len(steps):
            arguments = json.dumps({"cmd": steps[step]})
            item = {
                "type": "function_call",
                "call_id": f"call_{step}",
                "name": "exec_command",
                "arguments": arguments,
            }
        _stream(
            handler,
            {"type": "response.created", "response": {"id": f"resp_{step}"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": f"resp_{step}"}},
        )

    def _chat(self, handler):
        """aider takes edits as text, and asks separately for a commit's message."""
        body = self._read(handler)
        edit = f"{NOTE}\n```\n<<<<<<< SEARCH\n=======\n{TEXT}\n>>>>>>> REPLACE\n```\n{DONE}"
        reply = {"id": "chat", "created": 1, "model": body["model"]}
        if body.get("stream"):
            choice = {"index": 0, "delta": {"role": "assistant", "content": edit}, "finish_reason": "stop"}
            _stream(
                handler,
                reply | {"object": "chat.completion.chunk", "choices": [choice]},
                end="data: [DONE]\n\n",
            )
        else:
            choice = {
                "index": 0,
                "message": {"role": "assistant", "content": "Add the note"},
                "finish_reason": "stop",
            }
            text = json.dumps(reply | {"object": "chat.completion", "choices": [choice]})
            handler.reply(text.encode(), headers={"Content-Type": "application/json"})


def _stream(handler, *events, end=""):
    lines = (f"event: {each['type']}\n" if "type" in each else "" for each in events)
    text = (
        "".join(f"{name}data: {json.dumps(each)}\n\n" for name, each in zip(lines, events, strict=True)) + end
    )
    handler.reply(text.encode(), headers={"Content-Type": "text/event-stream"})
