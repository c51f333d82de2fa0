"""Numbers as people read them."""

from rollstream.cli.formatting import fixed, number


def test_a_number_loses_the_noise_of_a_sum_and_none_of_its_own_digits():
    values = [0.1 + 0.2, sum([0.1] * 10), -0.0, 0.99996, 123456789012345, 12345678901234.5]
    assert list(map(number, values)) == ["0.3", "1", "0", "0.99996", "123,456,789,012,345", "12,345,678,901,234.5"]


def test_a_mean_has_three_decimals_unless_those_would_hide_it():
    means = (1, 1 - 1e-16, 0.97436, 0.999392, 0.9996, 0.0012, -0.0, 1234567, None)
    assert list(map(fixed, means)) == ["1.000", "1.000", "0.974", "0.999", "0.9996", "0.0012", "0.000", "1,234,567", ""]
