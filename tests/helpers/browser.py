"""The viewer in Chromium."""

from contextlib import contextmanager

PATIENCE_MS = 60_000


@contextmanager
def watched_page(url, browser, width=1400, height=1000):
    """Gives a function that opens the page. A script error, a refused resource or a request elsewhere fails."""
    trouble = []
    with browser.new_page(viewport={"width": width, "height": height}) as page:
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: "Content Security" in message.text and trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or trouble.append(request.url))

        def go(state=""):
            page.goto(f"{url}/#{state}")
            return page

        yield go
        page.locator("#problem").wait_for(state="hidden")
    assert not trouble
