"""Texts that are written to tell tokenizers apart, by what each tries."""

TEXTS = {
    "prose": "The train left at seven, and crossed the river before the sun came up.",
    "digits": "In 1998 it cost 3.14159, then 1,234,567 and 00042; call 555-0199 or pay 12345678901.",
    "code": 'def f(x_1, *args):\n\treturn {"a": [x_1 ** 2]}  # ok\n}); <div class="a">&&||=>',
    "spaces": " one  two   three    four\t\tfive        six ",
    "line-ends": "one\ntwo\n\nthree\n\n\nfour\r\nfive \n six.\n\n",
    "contractions": "I'm sure they've said it's fine, but HE'LL say WE'RE late; don't, y'all, 'tis o'clock.",
    "case": "McDonald's iPhone XMLHttpRequest camelCaseWords SHOUTING snake_case",
    "composed-accents": "Caf\u00e9 na\u00efve Z\u00fcrich se\u00f1or \u00c5ngstr\u00f6m Vi\u1ec7t",
    "decomposed-accents": "Cafe\u0301 nai\u0308ve Zu\u0308rich sen\u0303or Vie\u0323\u0302t",
    "cjk": "今天天气很好。東京タワーへ行きます。안녕하세요 세계",
    "indic": "नमस्ते दुनिया, यह हिन्दी है। தமிழ் மொழி বাংলা ভাষা",
    "other-scripts": "Привет, мир! Γειά σου κόσμε. مرحبا بالعالم สวัสดีครับ",  # noqa: RUF001
    "emoji": "Good \U0001f44d\U0001f3fd family \U0001f468\u200d\U0001f469\u200d\U0001f467 \u2764\ufe0f!",
    "empty": "",
}
SPECIAL = "special-tokens"  # the name of the text that is made of the tokenizer's own

_ASKED = {"role": "user", "content": "What is 2 + 2?"}
CONVERSATIONS = {
    "one question": [_ASKED],
    "a system prompt": [{"role": "system", "content": "Answer briefly."}, _ASKED],
    "several turns": [
        _ASKED,
        {"role": "assistant", "content": " Four.\n"},
        {"role": "user", "content": "Why?"},
    ],
    "a finished answer": [_ASKED, {"role": "assistant", "content": "Four."}],
}
