"""Examples to calibrate and to test on, which share no photograph and no article.

The photographs are ImageNet's, one of each class, and the text is WikiText-2. Pages, lines and
speech are that text, drawn in matplotlib's fonts or read by espeak-ng.
"""

import io
import re
import subprocess
import wave
from functools import cached_property
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
from scipy.signal import resample_poly
from timing import open_session

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
FONTS = ["DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSerif"]
FONTS += ["DejaVuSerif-Italic", "STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic"]
VOICES = ["en-us", "en-gb", "en-us+f3", "en-gb+f2", "en-gb-scotland", "en-us+m3"]
UNDRESSED = re.compile("bikini|maillot|brassiere|trunks|diaper|bath|tub|shower|sunscreen")


class Examples:
    """One side of the split. Its methods give an array for each input, a row for each example."""

    def __init__(self, photos, text, model, is_test):
        self.folder, self.model, self.is_test = Path(photos), model, is_test
        self.text_file = Path(text, "test.txt" if is_test else "valid.txt")
        self.random = np.random.default_rng(int(is_test))

    @cached_property
    def photos(self):
        paths = sorted(self.folder.glob("*.JPEG"))[self.is_test :: 2]
        if not paths:
            raise FileNotFoundError(f"{self.folder} holds no photographs: see --help")
        return list(np.random.default_rng(0).permutation(paths))

    @cached_property
    def sentences(self):
        """Those with no unknown word, in order, and spaced as people write."""
        found = re.findall(
            r"(?m)(?:^ |(?<= \. ))([A-Z].*? \.)(?= )", self.text_file.read_text("utf-8")
        )
        whole = (s for s in found if s.isascii() and len(s) > 40 and not re.search('<unk>|"', s))
        return [re.sub(r" @(.)@ | (?=[.,;:)%'])|(?<=[($]) ", r"\1", s) for s in whole]

    def prose(self, sentences=1):
        start = self.random.integers(len(self.sentences) - sentences)
        return " ".join(self.sentences[start : start + sentences])

    def crops(self, rows):
        return {"pixel_values": _planes(map(_centre, map(_read, self.photos[:rows])))}

    def people(self, rows):
        """The photographs in which the detector is surest of a face."""
        session, faces = open_session(self.model, 1), [4 + 1, 4 + 12]

        def square(path):
            return (
                np.asarray(ImageOps.pad(_read(path), (320, 320), Image.BILINEAR, 0, (0, 0))) / 255
            )

        def doubt(path):
            return -session.run(None, {"images": _planes([square(path)])})[0][0, faces].max()

        dressed = (path for path in self.photos if not UNDRESSED.search(path.name))
        chosen = self.random.permutation(sorted(dressed, key=doubt)[:rows])
        return {"images": _planes(map(square, chosen))}

    def lines(self, rows):
        def line():
            font, words = self._font(self.random.integers(16, 33)), self.prose().split()
            height = round(font.size * 1.4)
            text = _take_line(words, font, height * 320 / 48 - 6)
            image, ink = self._paper(min(int(font.getlength(text)) + 6, height * 320 // 48), height)
            ImageDraw.Draw(image).text((3, height / 2), text, ink, font, "lm")
            image = self._scanned(image).resize((image.width * 48 // height, 48), Image.BILINEAR)
            return np.pad(_signed(image), [(0, 0), (0, 320 - image.width), (0, 0)])

        return {"x": _planes(line() for _ in range(rows))}

    def pages(self, rows):
        return {"x": _planes(_signed(self._page(320, 320)) for _ in range(rows))}

    def turned_pages(self, rows):
        pages = (self._page(480, 640).rotate(90 * row, expand=True) for row in range(rows))
        return {"x": _planes(map(_centre, pages))}

    def texts(self, rows, repository, more=()):
        texts = [self.prose(1 + row % 2) for row in range(rows)]
        shape = {"padding": "max_length", "truncation": True, "max_length": 64}
        found = _tokenizer(repository)(texts, return_token_type_ids=True, **shape)
        return {key: np.int64(found[key]) for key in ("input_ids", "attention_mask", *more)}

    def passages(self, rows, repository):
        texts = [self.prose(24) for _ in range(rows)]
        found = _tokenizer(repository)(texts, truncation=True, max_length=256)
        return {key: np.int64(found[key]) for key in ("input_ids", "attention_mask")}

    def speech(self, rows, repository):
        from transformers import AutoFeatureExtractor

        def clip(row):
            command = ["espeak-ng", "--stdout", "-v", VOICES[row % len(VOICES)], "-s", "155"]
            sound = subprocess.check_output([*command, self.prose(1 + row % 2)])
            with wave.open(io.BytesIO(sound)) as file:
                samples = np.frombuffer(file.readframes(10**7), np.int16) / 2**15
                samples = resample_poly(samples, 16_000, file.getframerate())
            return samples + self.random.normal(0, 0.002, len(samples))

        extract = AutoFeatureExtractor.from_pretrained(repository)
        found = extract([clip(row) for row in range(rows)], sampling_rate=16_000)
        return {"input_features": np.float32(found["input_features"])}

    def _font(self, size):
        name = f"{self.random.choice(FONTS)}.ttf"
        return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf", name), int(size))

    def _paper(self, width, height):
        paper, ink = (tuple(self.random.integers(*r, 3).tolist()) for r in [(205, 256), (0, 90)])
        return Image.new("RGB", (width, height), paper), ink

    def _scanned(self, image):
        blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(self.random.uniform(0, 0.7))))
        noise = self.random.normal(0, self.random.uniform(0, 6), blurred.shape)
        return Image.fromarray(np.uint8(np.clip(blurred + noise, 0, 255)))

    def _page(self, width, height):
        """Text, with a photograph laid over it."""
        (image, ink), font = self._paper(width, height), self._font(self.random.integers(12, 25))
        words = self.prose(30).split()
        for top in range(12, height - 30, int(font.size * self.random.uniform(1.3, 2.2))):
            ImageDraw.Draw(image).text((16, top), _take_line(words, font, width - 32), ink, font)
        photo = _read(self.random.choice(self.photos))
        photo.thumbnail((width // 2, height // 2))
        image.paste(photo, self.random.integers(0, [width // 2, height // 2]).tolist())
        tilted = image.rotate(self.random.normal(0, 2), Image.BILINEAR, fillcolor="white")
        return self._scanned(tilted)


def _take_line(words, font, width):
    line = words.pop(0) if words else ""
    while words and font.getlength(f"{line} {words[0]}") < width:
        line += f" {words.pop(0)}"
    return line


def _tokenizer(repository):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(repository)


def _read(path):
    return Image.open(path).convert("RGB")


def _centre(image):
    """ImageNet's recipe: the shorter side to 256, the middle 224, standardized."""
    middle = ImageOps.fit(image, (256, 256), Image.BICUBIC).crop((16, 16, 240, 240))
    return (np.asarray(middle) / 255 - MEAN) / DEVIATION


def _signed(image):
    """PaddleOCR's recipe: blue first, from -1 to 1."""
    return np.asarray(image)[..., ::-1] / 127.5 - 1


def _planes(images):
    return np.stack([np.float32(image).transpose(2, 0, 1) for image in images]).copy()
