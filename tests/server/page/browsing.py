"""What a user does on the page."""

from playwright.sync_api import expect

expect.set_options(timeout=60_000)


def upload(page, data, name="talk.wav"):
    page.set_input_files("#file", {"name": name, "mimeType": "audio/wav", "buffer": data})


def drop(page, files):
    """Drop files, given as their bytes by name."""
    page.route("**/dropped/*", lambda route: route.fulfill(body=files[route.request.url.rpartition("/")[2]]))
    transfer = page.evaluate_handle(
        """async names => {
            const transfer = new DataTransfer();
            for (const name of names) {
                transfer.items.add(new File([await (await fetch(`dropped/${name}`)).blob()], name));
            }
            return transfer;
        }""",
        list(files),
    )
    page.dispatch_event("main", "drop", {"dataTransfer": transfer})


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def texts(page):
    return page.locator("#transcript .text")


def select(page, index, words):
    """Select words in a paragraph, as a drag of the mouse would."""
    texts(page).nth(index).evaluate(
        """(field, words) => {
            field.focus();
            field.normalize();
            const at = field.textContent.indexOf(words);
            getSelection().setBaseAndExtent(field.firstChild, at, field.firstChild, at + words.length);
        }""",
        words,
    )


def correct(page, index, old, new):
    select(page, index, old)
    page.keyboard.type(new)


def wait_until_saved(page):
    expect(page.locator("#save-state")).to_have_text("Saved")


def marked(page, name):
    return page.evaluate("name => [...CSS.highlights.get(name)].map(String)", name)


def downloaded(page, item):
    button(page, "Download").press("Enter")
    with page.expect_download() as download:
        page.get_by_role("menuitem", name=item).first.press("Enter")
    return download.value.suggested_filename, download.value.path().read_text()


def until(page, expression):
    """Playwright's own wait evaluates a string, which the page's policy forbids."""
    page.wait_for_function(f"() => {expression}", timeout=60_000)


def wait_until_played(page, seconds):
    until(page, f"!media.paused && media.currentTime > {seconds}")
