import collections

import pytest
import torch

from pyutils import gen_derangement


def test_seeded_result():
    torch.manual_seed(0)
    torch.testing.assert_close(gen_derangement(5), torch.tensor([3, 4, 0, 1, 2]))
    torch.testing.assert_close(gen_derangement(0), torch.empty(0, dtype=torch.int64))


def test_all_nine_derangements_of_four_are_equally_likely():
    torch.manual_seed(0)
    counts = collections.Counter(tuple(gen_derangement(4).tolist()) for _ in range(4500))
    assert len(counts) == 9
    assert all(value != index for drawn in counts for index, value in enumerate(drawn))
    assert all(abs(count - 500) < 85 for count in counts.values())  # Four standard deviations.


@pytest.mark.parametrize(("n", "error"), [(1, ValueError), (-1, ValueError), (2.0, TypeError)])
def test_bad_size(n, error):
    with pytest.raises(error, match=f"n must .*{n}"):
        gen_derangement(n)
