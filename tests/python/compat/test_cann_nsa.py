"""`nsa_compress_attention_infer` against CANN's formulas, evaluated one query at a time in fp64."""

import dataclasses
import math

import numpy
import pytest
import torch

from compat.assertions import assert_rejects
from compat.references import paginate
from support import DTYPES, assert_output_accurate
from treadle.cann import nsa_compress_attention_infer

HEADS, KV_HEADS, DIM, VALUE_DIM, PAGE_SIZE, SCALE = 8, 2, 24, 16, 16, 0.4


@dataclasses.dataclass
class InferenceCase:
    """Random inputs for a batch with `query_counts` queries and `entry_counts` compressed entries."""

    query_counts: list[int]
    entry_counts: list[int]
    block: int = 32
    stride: int = 16
    select_block: int = 64
    select_count: int = 6
    dtype: torch.dtype = torch.float32

    def __post_init__(self):
        self.q = torch.randn(sum(self.query_counts), HEADS, DIM, dtype=self.dtype)
        self.ks = [torch.randn(count, KV_HEADS, DIM, dtype=self.dtype) for count in self.entry_counts]
        self.vs = [torch.randn(count, KV_HEADS, VALUE_DIM, dtype=self.dtype) for count in self.entry_counts]
        self.covered_lengths = [(count - 1) * self.stride + self.block for count in self.entry_counts]

    def run(self, **changes):
        k, v, table = paginate(PAGE_SIZE, self.ks, self.vs)
        arguments = {
            "query": self.q,
            "key": k.flatten(2),
            "value": v.flatten(2),
            "scale_value": SCALE,
            "head_num": HEADS,
            "key_value_head_num": KV_HEADS,
            "select_block_size": self.select_block,
            "select_block_count": self.select_count,
            "page_block_size": PAGE_SIZE,
            "compress_block_size": self.block,
            "compress_stride": self.stride,
            "block_table": table,
            "actual_seq_qlen": self.query_counts,
            "actual_cmp_seq_kvlen": self.entry_counts,
        }
        return nsa_compress_attention_infer(**{**arguments, **changes})

    def iterate_reference_results(self, lengths=None):
        """Yields each query's output and `(KV_HEADS, blocks)` block scores.

        `lengths` is `actual_sel_seq_kvlen` for a call with `atten_mask`, and None otherwise.
        """
        for b, rows in enumerate(self.q.double().split(self.query_counts)):
            for i, q in enumerate(rows):
                is_masked = lengths is not None and len(rows) > 1
                is_last_entry_masked = is_masked and len(rows) - 1 - i > lengths[b] - self.covered_lengths[b]
                k, v = (
                    x[b][: self.entry_counts[b] - is_last_entry_masked].double() for x in (self.ks, self.vs)
                )
                p = (SCALE * torch.einsum("hgd,ehd->hge", q.unflatten(0, (KV_HEADS, -1)), k)).softmax(-1)
                yield (
                    torch.einsum("hge,ehd->hgd", p, v).flatten(0, 1),
                    self.compute_block_scores(p.sum(1), self.covered_lengths[b]),
                )

    def compute_block_scores(self, p, token_count):
        r, c = self.select_block // self.stride, self.block // self.stride
        terms = [
            [e for m in range(r) for n in range(c) if 0 <= (e := r * (j + 1) - m - n) < p.shape[1]]
            for j in range(math.ceil(token_count / self.select_block))
        ]
        return torch.stack([p[:, entries].sum(1) for entries in terms], dim=1)

    def assert_matches_reference(self, result, lengths=None):
        out, indices = result
        outs, scores = zip(*self.iterate_reference_results(lengths), strict=True)
        assert out.dtype == self.dtype
        assert_output_accurate(out, torch.stack(outs))
        assert (indices.dtype, indices.shape) == (torch.int32, (len(outs), KV_HEADS, self.select_count))
        for block_lists, query_scores in zip(indices.long(), scores, strict=True):
            block_count = query_scores.shape[1]
            for block_list, score in zip(block_lists, query_scores, strict=True):
                assert block_list[:3].tolist() == [0, block_count - 2, block_count - 1][: self.select_count]
                assert len(set(block_list.tolist())) == self.select_count
                top_scores = score[1:-2].sort(descending=True).values[: len(block_list[3:])]
                torch.testing.assert_close(score[block_list[3:]], top_scores, rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_single_queries_need_no_query_lengths(dtype):
    case = InferenceCase([1, 1, 1], [95, 300, 23], dtype=dtype)
    case.assert_matches_reference(case.run(actual_seq_qlen=None))


@pytest.mark.parametrize("length_offset", [None, -40, -1, 0, 1, 2, 15, 100])
@pytest.mark.parametrize(
    ("block", "stride", "select_block"), [(32, 16, 64), (16, 16, 16), (64, 16, 64), (4, 2, 4)]
)
def test_several_queries_with_and_without_a_mask(block, stride, select_block, length_offset):
    """The entry counts cover every remainder modulo 4, so queries fall on both sides of a block boundary."""
    case = InferenceCase([4, 1, 0, 3, 4, 19], [40, 41, 30, 42, 43, 39], block, stride, select_block)
    if length_offset is None:
        case.assert_matches_reference(case.run())
    else:
        lengths = [token_count + length_offset for token_count in case.covered_lengths]
        case.assert_matches_reference(
            case.run(atten_mask=torch.zeros(1), actual_sel_seq_kvlen=lengths), lengths
        )


@pytest.mark.parametrize(("entry_count", "select_count"), [(8, 3), (8, 1), (31, 8), (28, 8), (90, 2)])
def test_selection_of_only_forced_blocks_or_all_blocks(entry_count, select_count):
    case = InferenceCase([2], [entry_count], select_count=select_count)
    case.assert_matches_reference(case.run(actual_cmp_seq_kvlen=torch.tensor([entry_count])))


@pytest.mark.parametrize("lengths", [None, [0, 0], [650, 700]], ids=str)
def test_mask_has_no_effect_on_single_queries(lengths):
    case = InferenceCase([1, 1], [40, 41])
    case.assert_matches_reference(case.run(atten_mask=torch.zeros(1), actual_sel_seq_kvlen=lengths))


@pytest.mark.parametrize(
    "convert", [numpy.array, numpy.int32, lambda x: list(numpy.array(x))], ids=["int64", "int32", "scalars"]
)
def test_numpy_lengths_are_accepted(convert):
    case = InferenceCase([3, 2], [33, 40])
    result = case.run(
        atten_mask=torch.zeros(1),
        select_block_size=numpy.int64(case.select_block),
        actual_seq_qlen=convert(case.query_counts),
        actual_cmp_seq_kvlen=convert(case.entry_counts),
        actual_sel_seq_kvlen=convert(case.covered_lengths),
    )
    case.assert_matches_reference(result, case.covered_lengths)


def test_block_order_matches_known_values():
    """Entries 11 and 18 have probabilities 0.55 and 0.45, so blocks 2 and 4 score 1.1 and 0.9 per head."""
    case = InferenceCase([1], [31], select_count=6)
    case.q.fill_(1 / (SCALE * DIM))
    case.ks[0].fill_(-1e4)
    case.ks[0][11], case.ks[0][18] = math.log(0.55), math.log(0.45)
    assert case.run()[1].tolist() == [[[0, 6, 7, 2, 4, 1]] * KV_HEADS]


@pytest.mark.parametrize("query_counts", [[3, 3], [1, 3], [0, 2]], ids=str)
def test_bsnd_is_tnd_with_padding(query_counts):
    case = InferenceCase(query_counts, [50, 33])
    is_used = torch.arange(3) < torch.tensor(query_counts)[:, None]
    dense = torch.full((2, 3, HEADS, DIM), math.nan).index_put_((is_used,), case.q)
    out, indices = case.run(
        query=dense, layout="BSND", actual_seq_qlen=None if is_used.all() else query_counts
    )
    case.assert_matches_reference((out[is_used], indices[is_used]))
    assert not out[~is_used].any()
    assert (indices[~is_used] == -1).all()


def test_zero_queries_give_empty_results():
    out, indices = InferenceCase([0, 0], [50, 33]).run()
    assert (out.shape, indices.shape) == ((0, HEADS, VALUE_DIM), (0, KV_HEADS, 6))


@pytest.mark.parametrize(
    ("changes", "error_message"),
    [
        ({"topk_mask": torch.zeros(1)}, "topk_mask"),
        ({"block_table": None}, "block_table"),
        ({"layout": "BNSD"}, "layout"),
        ({"head_num": 4}, "head_num"),
        ({"page_block_size": 32}, "page_block_size"),
        ({"key_value_head_num": 5}, "key_value_head_num"),
        ({"actual_seq_qlen": [2, 3]}, "actual_seq_qlen"),
        ({"actual_cmp_seq_kvlen": None}, "actual_cmp_seq_kvlen"),
        ({"actual_cmp_seq_kvlen": [40]}, "actual_cmp_seq_kvlen must hold 2"),
        ({"actual_cmp_seq_kvlen": [40, 100]}, "actual_cmp_seq_kvlen"),
        ({"actual_cmp_seq_kvlen": [40, 7], "select_block_count": 2}, "spans 2 selection blocks"),
        ({"actual_cmp_seq_kvlen": numpy.array([40.0, 40.0])}, "actual_cmp_seq_kvlen must hold 2"),
        ({"select_block_count": 12}, "select_block_count = 12"),
        ({"select_block_count": 0}, "select_block_count"),
        ({"compress_stride": 12}, "compress_stride"),
        ({"atten_mask": torch.zeros(1)}, "actual_sel_seq_kvlen"),
    ],
)
def test_invalid_argument_is_rejected_by_name(changes, error_message):
    with assert_rejects(nsa_compress_attention_infer, error_message):
        InferenceCase([2, 1], [40, 40]).run(**changes)
