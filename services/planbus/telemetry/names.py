"""Every name that is exported. Those under `gen_ai.` are OpenTelemetry's, which may yet change them."""

SCOPE = "planbus"
CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

# A span's name is one of these, followed by its subject. The first four are GenAI operations.
INVOKE_AGENT = "invoke_agent"
EXECUTE_TOOL = "execute_tool"
PLAN = "plan"
CHAT = "chat"
SUBMIT = "submit"
STEP = "step"
CALL = "call"
CONSULT = "consult"
CHECK = "check"
FILL = "fill"
WAIT = "wait"
REQUEST = "request"
BROADCAST = "broadcast"
WRITE_WORLD = "write world"

OPERATION = "gen_ai.operation.name"
AGENT_NAME = "gen_ai.agent.name"
TOOL_NAME = "gen_ai.tool.name"
CALL_ID = "gen_ai.tool.call.id"
ARGUMENTS = "gen_ai.tool.call.arguments"
RESULT = "gen_ai.tool.call.result"
PROVIDER = "gen_ai.provider.name"
#: The conventions' values, where they differ from the providers in a model's name.
PROVIDERS = {
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
REQUEST_MODEL = "gen_ai.request.model"
RESPONSE_MODEL = "gen_ai.response.model"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
TOKEN_TYPE = "gen_ai.token.type"
ERROR_TYPE = "error.type"

RUN_ID = "planbus.run.id"
STEP_ID = "planbus.step"
ATTEMPT = "planbus.attempt"
APP = "planbus.app"
POOL = "planbus.pool"
LAYER = "planbus.layer"
OUTCOME = "planbus.outcome"
RULE = "planbus.rule"
WORKER = "planbus.worker"
CHILD = "planbus.child.id"
GOAL = "planbus.goal"
ANSWER = "planbus.answer"
KEYS = "planbus.world.keys"
USD = "planbus.cost.usd"
TOKENS = "planbus.cost.tokens"

# Metrics, each with its unit and its description.
BACKLOG = "planbus.backlog", "{message}", "Messages that wait for a pool, a named agent or a router."
RUN_DURATION = "planbus.run.duration", "s", "From the submission of a run to its end."
CALL_DURATION = "planbus.call.duration", "s", "From the dispatch of a call or consultation to its result."
QUEUE_DURATION = "planbus.queue.duration", "s", "How long a call or consultation waited for a worker."
RETRIES = "planbus.retries", "{retry}", "Calls and consultations that failed, and are tried again."
REPLANS = "planbus.replans", "{plan}", "Accepted plans after a run's first."
COST = "planbus.cost", "USD", "What tools and models were reported to cost."
TOKENS_SPENT = "planbus.tokens", "{token}", "The tokens that tools and models were reported to use."
TOKEN_USAGE = "gen_ai.client.token.usage", "{token}", "The tokens of one request to a model."
