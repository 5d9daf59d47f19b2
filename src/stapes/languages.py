"""Codes, locale tags and names of languages, all read as one code."""

import re
from unicodedata import normalize

# Each code, then what else the language is called: in English, in itself, and in three letters.
_TABLE = """
af afrikaans|am amharic|ar arabic العربية ara|as assamese|az azerbaijani|ba bashkir|be belarusian
bg bulgarian bul|bn bengali bangla ben|bo tibetan|br breton|bs bosnian|ca catalan valencian català cat
cs czech čeština ces cze|cy welsh|da danish dansk dan|de german deutsch deu ger|el greek ελληνικά ell gre
en english 英文 英语 eng|es spanish castilian español spa|et estonian|eu basque
fa persian farsi فارسی fas per|fi finnish suomi fin|fo faroese|fr french français fra fre|gl galician
gu gujarati|ha hausa|haw hawaiian|he hebrew עברית iw heb|hi hindi हिन्दी हिंदी hin|hr croatian hrv
ht haitian|hu hungarian magyar hun|hy armenian|id indonesian in ind|is icelandic|it italian italiano ita
ja japanese 日本語 日文 日语 jpn|jw javanese jv|ka georgian|kk kazakh|km khmer|kn kannada
ko korean 한국어 韩文 韩语 kor|la latin|lb luxembourgish letzeburgesch|ln lingala|lo lao|lt lithuanian
lv latvian|mg malagasy|mi maori māori|mk macedonian|ml malayalam|mn mongolian|mr marathi|ms malay msa
mt maltese|my burmese myanmar|ne nepali|nl dutch flemish nederlands nld dut|nn nynorsk
no norwegian norsk bokmål nb nor nob|oc occitan|pa punjabi panjabi|pl polish polski pol|ps pashto pushto
pt portuguese português por|ro romanian moldavian moldovan română ron rum|ru russian русский rus|sa sanskrit
sd sindhi|si sinhala sinhalese|sk slovak slk|sl slovenian slovene|sn shona|so somali|sq albanian
sr serbian srp|su sundanese|sv swedish svenska swe|sw swahili|ta tamil tam|te telugu|tg tajik
th thai ไทย tha|tk turkmen|tl tagalog filipino fil|tr turkish türkçe tur|tt tatar
uk ukrainian українська ukr|ur urdu urd|uz uzbek|vi vietnamese vie|yi yiddish|yo yoruba
yue cantonese 粤语 粵語|zh chinese mandarin 中文 汉语 普通话 cmn zho chi
"""
_ENTRIES = [entry.split() for entry in re.split(r"[|\n]", _TABLE.strip())]
_NAMES = {code: english.capitalize() for code, english, *_ in _ENTRIES}
_CODES = {name: names[0] for names in _ENTRIES for name in names}
_CODES |= {"tiếng việt": "vi", "bahasa indonesia": "id", "norwegian nynorsk": "nn", "zh yue": "yue"}

WRITTEN_WITHOUT_SPACES = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})


def language_code(text: str) -> str:
    """Reads pt-BR, en_US.UTF-8 and Chinese (Simplified) alike. What is unknown comes back as it is."""
    parts = [part for part in re.split(r"[-_\s(),.]+", normalize("NFKC", text).lower()) if part]
    return _CODES.get(" ".join(parts[:2])) or _CODES.get(parts[0] if parts else "") or text.strip()


def language_name(code: str) -> str | None:
    return _NAMES.get(code)
