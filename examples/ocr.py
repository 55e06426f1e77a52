"""Read the text in a photo with RapidOCR, unmodified, running on convolt.

pip install rapidocr-onnxruntime==1.4.4
python examples/ocr.py page.png
"""

import sys

import convolt


def main(photo: str) -> None:
    convolt.replace_onnxruntime()
    from rapidocr_onnxruntime import RapidOCR  # imported after the swap, so that it finds convolt

    lines, _ = RapidOCR()(photo)
    for _box, text, confidence in lines or ():
        print(f"{confidence:.2f}  {text}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
