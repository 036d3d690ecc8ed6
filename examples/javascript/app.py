"""A Python planner whose one step is served by executor.js."""

from planbus import App, Intent, Plan, State, Step

app = App("notes")


@app.planner
def plan(state: State) -> Intent:
    note = Step(id="note", tool="js:append_note", args={"text": "${input.text}"}, why=state.goal)
    return Plan(steps=[note], answer="Noted ${note.words} words")
