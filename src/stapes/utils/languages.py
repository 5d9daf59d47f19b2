"""Language codes, and the names and locale tags that stand for them."""

import re
from typing import Literal
from unicodedata import normalize

# Each code, then what else the language is called: in English, in itself, and in three letters.
_TABLE = """
af afrikaans afr|am amharic amh|ar arabic العربية ara|as assamese asm|az azerbaijani aze
ba bashkir bak|be belarusian bel|bg bulgarian bul|bn bengali bangla ben|bo tibetan bod tib
br breton bre|bs bosnian bos|ca catalan valencian català cat|cs czech čeština ces cze
cy welsh cym wel|da danish dansk dan|de german deutsch deu ger|el greek ελληνικά ell gre
en english 英文 英语 eng|es spanish castilian español spa|et estonian est|eu basque eus baq
fa persian farsi فارسی fas per|fi finnish suomi fin|fo faroese fao|fr french français fra fre
ga irish gaeilge gle|gl galician glg|gu gujarati guj|ha hausa hau|haw hawaiian|he hebrew עברית iw heb
hi hindi हिन्दी हिंदी hin|hr croatian hrv scr|ht haitian hat|hu hungarian magyar hun
hy armenian hye arm|id indonesian in ind|is icelandic isl ice|it italian italiano ita
ja japanese 日本語 日文 日语 jpn|jw javanese jv jav|ka georgian kat geo|kk kazakh kaz|km khmer khm
kn kannada kan|ko korean 한국어 韩文 韩语 kor|la latin lat|lb luxembourgish letzeburgesch ltz|ln lingala lin
lo lao|lt lithuanian lit|lv latvian lav|mg malagasy mlg|mi maori māori mri mao|mk macedonian mkd mac
ml malayalam mal|mn mongolian mon|mr marathi mar|ms malay msa may|mt maltese mlt
my burmese myanmar mya bur|ne nepali nep|nl dutch flemish nederlands nld dut|nn nynorsk nno
no norwegian norsk bokmål nb nor nob|oc occitan oci|pa punjabi panjabi pan|pl polish polski pol
ps pashto pushto pus|pt portuguese português por|ro romanian moldavian moldovan română ron rum mol
ru russian русский rus|sa sanskrit san|sd sindhi snd|si sinhala sinhalese sin|sk slovak slk slo
sl slovenian slovene slv|sn shona sna|so somali som|sq albanian sqi alb|sr serbian srp scc
su sundanese sun|sv swedish svenska swe|sw swahili swa|ta tamil tam|te telugu tel|tg tajik tgk
th thai ไทย tha|tk turkmen tuk|tl tagalog filipino fil tgl|tr turkish türkçe tur|tt tatar tat
uk ukrainian українська ukr|ur urdu urd|uz uzbek uzb|vi vietnamese vie|yi yiddish yid|yo yoruba yor
yue cantonese 粤语 粵語|zh chinese mandarin 中文 汉语 普通话 cmn zho chi
"""
_ENTRIES = [entry.split() for entry in re.split(r"[|\n]", _TABLE.strip())]
LANGUAGE_NAMES = {code: english.capitalize() for code, english, *_ in _ENTRIES}
_CODES = {name: names[0] for names in _ENTRIES for name in names}
_CODES |= {"tiếng việt": "vi", "bahasa indonesia": "id", "norwegian nynorsk": "nn", "zh yue": "yue"}

# Fun-ASR's 31 languages, by the names that its prompts use and that its clients send.
_CHINESE_TABLE = """
zh 中文|en 英文|yue 粤语|ja 日文|ko 韩文|vi 越南语|id 印尼语|th 泰语|ms 马来语|tl 菲律宾语|ar 阿拉伯语
hi 印地语|bg 保加利亚语|hr 克罗地亚语|cs 捷克语|da 丹麦语|nl 荷兰语|et 爱沙尼亚语|fi 芬兰语|el 希腊语
hu 匈牙利语|ga 爱尔兰语|lv 拉脱维亚语|lt 立陶宛语|mt 马耳他语|pl 波兰语|pt 葡萄牙语|ro 罗马尼亚语
sk 斯洛伐克语|sl 斯洛文尼亚语|sv 瑞典语
"""
CHINESE_NAMES: dict[str, str] = dict(re.findall(r"([a-z]+) (\w+)", _CHINESE_TABLE))
_CODES |= {name: code for code, name in CHINESE_NAMES.items()}

WRITTEN_WITHOUT_SPACES = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})

CHINESE_LANGUAGES = ("zh", "yue")
Script = Literal["simplified", "traditional", "hong_kong"]  # Hong Kong has its own traditional forms.
# What a tag or name may say of the script. A script's own name outweighs a region, so it comes first.
_SCRIPT_WORDS: dict[Script, str] = {
    "simplified": "hans simplified chs 简体",
    "traditional": "hant traditional cht 繁體",
}
_REGION_WORDS: dict[Script, str] = {"simplified": "cn sg my", "traditional": "tw", "hong_kong": "hk mo"}
SCRIPT_TAGS: dict[Script, str] = {"simplified": "Hans", "traditional": "Hant", "hong_kong": "HK"}


def language_code(text: str) -> str:
    """The code for a code, tag or name, such as pt-BR, en_US.UTF-8 or Chinese (Simplified).

    Text that names no known language is returned as it is.
    """
    parts = _parts(text)
    return _CODES.get(" ".join(parts[:2])) or _CODES.get(parts[0] if parts else "") or text.strip()


def chinese_script(text: str) -> Script | None:
    """The script that a tag or name of Chinese asks for, such as zh-TW, zh-Hans or Chinese (Simplified)."""
    if language_code(text) not in CHINESE_LANGUAGES:
        return None
    parts = set(_parts(text))
    named, regional = (
        next((script for script, words in table.items() if parts & set(words.split())), None)
        for table in (_SCRIPT_WORDS, _REGION_WORDS)
    )
    return regional if (named, regional) == ("traditional", "hong_kong") else named or regional


def language_tag(text: str) -> str:
    """The code, followed by the script if the text asks for one: de for de-AT, but zh-Hant for zh-TW."""
    script = chinese_script(text)
    return f"{language_code(text)}-{SCRIPT_TAGS[script]}" if script else language_code(text)


def _parts(text: str) -> list[str]:
    return [part for part in re.split(r"[-_\s(),.]+", normalize("NFKC", text).lower()) if part]


def language_name(code: str) -> str | None:
    """The language's English name, or None for an unknown code."""
    return LANGUAGE_NAMES.get(code)
