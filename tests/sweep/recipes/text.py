"""Operators on strings and encoded pictures."""

import io

import numpy as np
from PIL import Image

from tests.sweep.draw import recipe
from tests.sweep.judges import exact
from tests.sweep.values import among, extreme


@recipe("RegexFullMatch", exact)
def regex_full_match(d):
    d.data(d.shape())
    d.set(pattern=d.pick("a", "[aA].*", r"\d+", "(the|b)?", "n."))


@recipe("StringSplit", exact)
def string_split(d):
    d.data(d.shape(0, 2))
    d.option("delimiter", "", ",", " ", "a")
    d.option("maxsplit", 1, 2)


@recipe("StringNormalizer", exact)
def string_normalizer(d):
    d.data(d.pick([d.size()], [1, d.size()]), among("a", "A", "the", "The", "Cat", "big dog"))
    d.option("stopwords", ["the"], ["a", "Cat"])
    d.option("case_change_action", "LOWER", "UPPER", "NONE")
    d.flags("is_case_sensitive")
    d.set(locale="C.UTF-8")  # the default need not be installed


@recipe("TfIdfVectorizer")
def tf_idf(d):
    tokens = ["a", "b", "c"] if d.dtype().kind == "O" else [3, 5, 7]
    d.data(d.pick([d.size()], [d.integer(1, 3), d.size()]), among(*tokens))
    pool = [tokens[index] for index in (0, 2, 0, 1, 1, 1, 2, 0)]
    shortest = d.integer(1, 2)
    d.set(**{"pool_strings" if d.x.dtype.kind == "O" else "pool_int64s": pool})
    d.set(ngram_counts=[0, 2], ngram_indexes=d.rng.permutation(5).tolist())
    d.set(min_gram_length=shortest, max_gram_length=d.integer(shortest, 2))
    d.option("max_skip_count", 0, 1, 2)
    d.option("mode", "TF", "IDF", "TFIDF")
    d.option("weights", d.floats(5))


@recipe("ImageDecoder", exact)
def image_decoder(d):
    pixels = d.array((d.size(), d.size(), 3), np.uint8, extreme)
    picture, file = Image.fromarray(pixels), io.BytesIO()
    picture.save(file, d.pick("PNG", "BMP", "TIFF", "PPM"))
    d.give(np.frombuffer(file.getvalue(), np.uint8))
    grey = np.asarray(picture.convert("L"))[..., None]
    decoded = {"RGB": pixels, "BGR": pixels[..., ::-1], "Grayscale": grey}
    d.option("pixel_format", *decoded)
    d.formula = lambda _: decoded[d["pixel_format"]]
