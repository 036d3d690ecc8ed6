"""Whether a verdict or a reply may settle a question. Clients ask first, and the router asks again."""

from planbus.common.jsonschema.validate import violations
from planbus_schemas.codes import QuestionKind
from planbus_schemas.messages import Reply, Verdict
from planbus_schemas.outcomes import Question


def response_error(question: Question, word: Verdict | Reply) -> str | None:
    is_approval = question.kind is QuestionKind.APPROVAL
    if isinstance(word, Verdict):
        return (
            None
            if is_approval
            else f'Question "{question.id}" is no approval. Use `answer`, or cancel the run.'
        )
    if is_approval:
        return f'Question "{question.id}" is an approval, which no answer settles. Use `approve` or `deny`.'
    if question.schema is None or not (found := violations(question.schema, word.value)):
        return None
    if question.kind is QuestionKind.UNKNOWN_OUTCOME:
        return (
            f'Answer question "{question.id}" with succeeded, failed, retry, or '
            '{"outcome": "succeeded", "value": RESULT} with a result that fits the tool.'
        )
    return f'That answer does not fit question "{question.id}": {"; ".join(found)}.'
