"""The number of values in each tensor of the models that the benchmarks use."""

TABLE_WIDTH = 64
TABLE_STEPS = 10  # In one turn on the embedding table.


def resnet50_sizes():
    sizes = []

    def convolution(inputs, outputs, kernel):  # With its BatchNorm's weight and bias.
        sizes.extend([outputs * inputs * kernel * kernel, outputs, outputs])

    convolution(3, 64, 7)
    inputs = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            convolution(inputs, width, 1)
            convolution(width, width, 3)
            convolution(width, 4 * width, 1)
            if block == 0:
                convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    sizes.extend([1000 * inputs, 1000])
    assert (len(sizes), sum(sizes)) == (161, 25_557_032)
    return sizes


def gpt2_sizes():
    width = 768
    norm = [width, width]
    attention = [3 * width * width, 3 * width, width * width, width]
    feed_forward = [4 * width * width, 4 * width, 4 * width * width, width]
    sizes = [50257 * width, 1024 * width, *(norm + attention + norm + feed_forward) * 12, *norm]
    assert (len(sizes), sum(sizes)) == (148, 124_439_808)
    return sizes
