"""The page at `/`, in a real browser the size of a phone."""

import json
import re
import shutil

import pytest
from server_kit import HELLO, THINK, serving

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed"),
]
MARKUP = "<img src=x onerror=alert(1)><b>" + "w" * 80


def test_a_chat_with_a_key_and_a_race(artifact, local):
    from playwright.sync_api import expect, sync_playwright

    flags = "--api-key", "sesame", "--draft-tokens", "4"
    with serving(artifact, *flags, key="sesame") as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, asked, errors = browser.new_page(viewport={"width": 360, "height": 700}), [], []
        page.on("request", lambda request: asked.append(request))
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=30_000)

        def send(text):
            page.fill("#prompt", text)
            page.press("#prompt", "Enter")

        page.add_init_script("Math.random = () => 0.25")  # which gives the seed
        page.goto(server.url)
        for key, said in (("wrong", "needs its API key"), ("sesame", "key is wrong")):
            expect(page.locator("#error")).to_contain_text(said)
            page.fill("#key", key)
            page.press("#key", "Enter")
        page.fill("#length", "60")
        page.fill("#temperature", "1")
        send("Hello")
        page.click(".race")
        seed = asked[-1].post_data_json["seed"]
        expected = local.generate(HELLO, max_tokens=60, temperature=1, seed=seed, draft_tokens=4)
        expect(page.locator(".verdict")).to_contain_text(f"The same {len(expected.token_ids)} tokens")
        answer, accepted = page.locator("section").first, [each.accepted for each in expected.stats.rounds]
        assert answer.locator(".drafter, .lookup, .table").count() == sum(accepted)
        assert page.locator(".plain .target").count() == len(expected.token_ids)
        shares = [sum(x > i for x in accepted) / len(accepted) for i in range(max(accepted))]
        shown = [int(x.partition("%")[0]) for x in answer.locator(".positions div").all_text_contents()]
        assert shown == pytest.approx([100 * each for each in shares], abs=0.51)
        figures = answer.locator(".figures").text_content()
        assert float(re.search(r"(\S+) tokens a round", figures)[1]) == pytest.approx(
            expected.stats.tokens_per_round, abs=0.01
        )
        colour = "each => getComputedStyle(each).backgroundColor"
        assert len({each.evaluate(colour) for each in page.locator(".legend span").all()}) == 4

        # From here the server is made to write markup, and then something else when it is raced.
        def constrain(route):
            body = route.request.post_data_json
            wanted = {"guided_json": {"const": "other" if body.get("draft_tokens") == 0 else MARKUP}}
            route.continue_(
                post_data=json.dumps(body | wanted | {"max_tokens": 200, "logit_bias": {THINK: -100}})
            )

        page.route("**/completions", constrain)
        send(MARKUP)
        page.locator(".race").nth(1).click()
        expect(page.locator(".verdict").last).to_contain_text("They differ from token")
        assert [each["role"] for each in asked[-1].post_data_json["messages"]] == [
            "user",
            "assistant",
            "user",
        ]
        assert json.loads(page.locator(".text").nth(2).text_content()) == MARKUP
        assert page.locator("img, b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        send("x" * 5000)
        expect(page.locator("#error")).to_contain_text("too long")
        assert errors == [] and all(each.url.startswith(f"{server.url}/") for each in asked)
