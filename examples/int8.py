"""Quantize a sentence encoder, and see how far its embeddings move.

python examples/int8.py sentences.txt small.onnx
"""

from pathlib import Path

from sentence_embeddings import embed, load_tokenizer, parser_for_a_model, tokenize

import kilnc


def main(arguments=None):
    parser = parser_for_a_model(__doc__)
    parser.add_argument("sentences", type=Path, help="a hundred or so of your own, one a line")
    parser.add_argument("output", type=Path)
    options = parser.parse_args(arguments)

    original, tokenizer = kilnc.compile(options.model), load_tokenizer(options.tokenizer)
    lines = list(filter(None, options.sentences.read_text("utf-8-sig").splitlines()))
    calibration = [tokenize(tokenizer, original, [line]) for line in lines[::2]]
    kilnc.compress(options.model, calibration).save(options.output)

    unseen = tokenize(tokenizer, original, lines[1::2])
    cosines = (embed(original, unseen) * embed(kilnc.compile(options.output), unseen)).sum(axis=1)
    print(
        f"On {len(cosines)} other sentences, the least cosine to the original: {cosines.min():.3f}"
    )


if __name__ == "__main__":
    main()
