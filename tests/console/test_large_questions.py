import pytest

from console.harness import at, step
from support.servers import until


@pytest.mark.slow
def test_a_response_holds_few_large_questions_and_the_pages_hold_them_all(api):
    mails = step("m", "send", {"value": "${input.doc}"}, for_each=list(range(5)))
    run = api.start(mails, input={"doc": (doc := "x" * 2_200_000)})

    def all_asked():
        return api.get(at(run, "page"))["open_questions"] == 5

    until(all_asked)
    pages, page = [], {"next": 0}
    while page["next"] is not None:
        page = api.get("v1/questions", cursor=page["next"])
        pages.append([each for each in page["questions"] if each["run_id"] == run])
    assert max(map(len, pages)) == 2
    listed = [each for page in pages for each in page]
    assert [each["id"] for each in listed if each["args"] == {"value": doc}] == ["q1", "q2", "q3", "q4", "q5"]
    assert len(api.get(at(run))["questions"]) == len(api.get(at(run, "page"))["questions"]) == 2
    api.post(f"{at(run)}/cancel", by="ann")
    api.until(run, "cancelled")
