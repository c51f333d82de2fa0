"""Agents that do things to their history, as prompts for the puppet, and the model that answers them."""

from .model import bash_call

HELPERS = """
system, history = "Be brief.", []

def prompt():
    return received[-1]["params"]["prompt"][-1]["text"]

def user(text):
    return {"role": "user", "content": text}

def complete(*messages):
    return json.loads(call({"messages": messages})[1])["choices"][0]["message"]

def step(*news):
    history.extend(news)
    history.append(complete({"role": "system", "content": system}, *history))
    return history[-1]

def result(text):
    return {"role": "tool", "tool_call_id": history[-1]["tool_calls"][0]["id"], "content": text}

def turn():
    say(step(user(f"<task>{prompt()}</task>"))["content"])

def fresh():
    say(complete(user(prompt()))["content"])

def summarise():
    summary = complete(*history, user("Summarise."))["content"]
    history[:] = [user(f"{summary} It began with {history[0]['content']}")]

def edit_system():
    global system
    system += " Really."

def subagent():
    step(user(prompt()))
    say(step(result(complete(user("Look around."))["content"]))["content"])

def again():
    complete({"role": "system", "content": system}, *history, user(f"<task>{prompt()}</task>"))
    turn()

def title():
    complete(user(f"Write a title for this session: {prompt()}"))
"""
TASKS = {
    "summary": ["turn() # one", "turn() # two", "summarise(); turn() # three"],
    "fresh": ["fresh() # one", "fresh() # two", "fresh() # three"],
    "same": ["fresh() # one", "fresh() # two", "fresh() # one"],
    "system": ["turn() # one", "edit_system(); turn() # two", "edit_system(); title(); turn() # three"],
    "subagent": ["subagent() # run", "again() # dice"],
    "title": ["step(user(prompt())); step(result('run')); title(); os._exit(1) # run"],
    "silent": ["pass # one", "turn() # two"],
}
SEAT = {"harness": {"env": {"PUPPET_START": HELPERS}}}


def rows():
    return [{"id": key, "prompt": first, "followups": rest, "answer": "ok"} for key, (first, *rest) in TASKS.items()]


def answering():
    """The model names the word after the last #. It calls a tool for "run", and never repeats itself for "dice"."""
    throws = []

    def answer(request):
        text = request["messages"][-1]["content"]
        word = text.rpartition("# ")[2].removesuffix("</task>")
        if text.startswith("Write a title"):
            return "A title"
        if word == "run":
            return bash_call("ls", f"call_{len(request['messages'])}")
        throws.extend([word] * (word == "dice"))
        usage = {"prompt_tokens": 10, "completion_tokens": 4, "completion_tokens_details": {"reasoning_tokens": 3}}
        return {"content": f"On {word}" + "!" * (word == "dice") * len(throws), "usage": usage}

    return answer
