"""The work of dense MLA. A *piece* is a run of one query's keys, and has its own row of partial results.

A *share* is a run of pieces. It goes to one block for each tile of heads, and those find each other's keys in
L2. The planner has checked every page that a piece needs.
"""

from dataclasses import dataclass, fields

from cutlass import Boolean, Int32, Int64

from keen_attn.kernels.attention.schedule.problem import Ints
from keen_attn.kernels.device import ptx
from keen_attn.kernels.sparse.selection import Selection, Work
from keen_attn.kernels.specs.dense_mla import RECORD_BYTES


@dataclass(frozen=True)
class PiecePlan:
    """Records in global memory, for the queries of one launch."""

    address: Int64
    first_query: Int32
    queries: Int32
    shares: Int32

    def share_at(self, share: Int32) -> Int64:
        """Its first piece. A further record ends the last share."""
        return self.address + share * RECORD_BYTES

    def query_at(self, index: Int32) -> Int64:
        """Its first piece, the end of its pieces, and whether its metadata is bad."""
        return self.share_at(self.shares + 1 + index)

    def piece_at(self, piece: Int32) -> Int64:
        """Its query, its request, its first key, and how many keys it has."""
        return self.query_at(self.queries + piece)


@dataclass(frozen=True)
class BlockTable:
    """A key's id is how far it lies into the cache, in a unit that divides both of the cache's strides."""

    pages: Ints
    width: Int32
    page_size_log2: Int32
    page_ids: Int32  # from one page to the next
    key_ids: Int32  # from one key of a page to the next


@dataclass(frozen=True)
class Piece(Work):
    """Its ids count from its first key."""

    first_entry: Int32  # of its request, in the table
    first_key: Int32


@dataclass(frozen=True, kw_only=True)
class _Tabled(Selection):
    table: BlockTable

    def extent(self, work: Work) -> Int32:
        return work.end


@dataclass(frozen=True, kw_only=True)
class Slots(_Tabled):
    """The ids of one piece, which is all its work."""

    piece: Piece

    def work(self, item: Int32) -> Work:
        return self.piece

    def at(self, query: Int32, index: Int32) -> Int64:
        entry = self.piece.first_entry + ((self.piece.first_key + index) >> self.table.page_size_log2)
        return self.table.pages.address + ptx.wide(entry, Int32(self.table.pages.step) & -2)

    def read(self, query: Int32, index: Int32, exists: Boolean) -> Int32:
        return self.id_in(self.page(index, exists), index)

    def page(self, index: Int32, exists: Boolean) -> Int32:
        """Or -1, which gives an id of -1."""
        return super().read(self.piece.query, index, exists)

    def id_in(self, page: Int32, index: Int32) -> Int32:
        offset = (self.piece.first_key + index) & ((Int32(1) << self.table.page_size_log2) - 1)
        return ptx.select(page < 0, -1, page * self.table.page_ids + offset * self.table.key_ids)


@dataclass(frozen=True, kw_only=True)
class Pieces(_Tabled):
    """Those of the block's share."""

    plan: PiecePlan

    def _first_piece(self, further_shares: int = 0) -> Int32:
        share = ptx.divide(ptx.block(), self.head_tiles) + further_shares
        return ptx.load("global", self.plan.share_at(share))

    def items(self) -> Int32:
        return self._first_piece(1) - self._first_piece()

    def work(self, item: Int32) -> Piece:
        index, tiles = self._first_piece() + item, self.head_tiles
        query, request, first_key, count = ptx.load("global", self.plan.piece_at(index), 4)
        head = (ptx.block() - ptx.divide(ptx.block(), tiles) * tiles) * self.rows
        return Piece(query, head, index, Int32(0), count, request * self.table.width, first_key)

    def ids_of(self, work: Work) -> Selection:
        assert isinstance(work, Piece)
        return Slots(**{field.name: getattr(self, field.name) for field in fields(_Tabled)}, piece=work)
