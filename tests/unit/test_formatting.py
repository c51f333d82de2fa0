"""Numbers as people read them."""

from rollstream.cli.formatting import number


def test_a_number_loses_the_noise_of_a_sum_and_none_of_its_own_digits():
    values = [0.1 + 0.2, sum([0.1] * 10), -0.0, 0.99996, 123456789012345, 12345678901234.5]
    assert list(map(number, values)) == ["0.3", "1", "0", "0.99996", "123,456,789,012,345", "12,345,678,901,234.5"]
