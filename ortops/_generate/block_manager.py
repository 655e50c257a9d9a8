"""Which blocks of a paged cache belong to which sequence, and which hold a prefix to reuse."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

NO_BLOCK = -1


@dataclass(frozen=True)
class CacheLayout:
    """The pools of a cache. Sliding-window layers may have one of their own."""

    block_size: int
    blocks: int
    windowed_blocks: int = 0
    window: int = 0  # the keys that a token of those layers sees, its own included

    @property
    def capacity(self) -> int:
        return self.blocks * self.block_size

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def blocks_behind_window(self, position: int) -> int:
        return max(position - self.window + 1, 0) // self.block_size


class BlockPool:
    """Reference-counted blocks.

    A block with a hash keeps its contents when its last user leaves. Such blocks are evicted once
    no empty one is left, the least recently used first.
    """

    def __init__(self, size: int) -> None:
        self._references = [0] * size
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._block_of

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._references[block] = 1
        return block

    def share(self, block_hash: bytes) -> int:
        block = self._block_of[block_hash]
        if not self._references[block]:
            del self._evictable[block]
        self._references[block] += 1
        return block

    def publish(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_of:
            self._block_of[block_hash], self._hash_of[block] = block, block_hash

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)


class BlockTable:
    """One sequence's blocks in each pool, by position."""

    def __init__(self) -> None:
        self.blocks = array("i")
        self.windowed = array("i")
        self.expired = 0  # this many of `windowed` lie behind the window, and are NO_BLOCK
        self.published = 0  # this many blocks have been offered for reuse


class BlockManager:
    """Hands out the blocks of both pools. A block's hash covers every token up to its end."""

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.pool = BlockPool(layout.blocks)
        self.windowed_pool = BlockPool(layout.windowed_blocks)

    def count_cached(self, hashes: Sequence[bytes]) -> int:
        """How many of a sequence's first blocks need no computing."""
        usable = last_gap = 0
        for count, block_hash in enumerate(hashes, 1):
            if block_hash not in self.pool:
                break
            if self.layout.window and block_hash not in self.windowed_pool:
                last_gap = count
            # Sliding-window layers need only the blocks that the next token sees.
            if not last_gap or last_gap <= self._expired_after(count):
                usable = count
        return usable

    def share(self, hashes: Sequence[bytes]) -> BlockTable:
        """A new table that starts with these blocks, which `count_cached` has found."""
        table = BlockTable()
        table.blocks.extend(map(self.pool.share, hashes))
        table.published = len(hashes)
        if self.layout.window:
            table.expired = self._expired_after(len(hashes))
            table.windowed.extend([NO_BLOCK] * table.expired)
            table.windowed.extend(map(self.windowed_pool.share, hashes[table.expired :]))
        return table

    def reserve(self, table: BlockTable, length: int, start: int, end: int) -> bool:
        """Make room for a sequence of that length, whose next step computes `start` to `end`."""
        missing = self.layout.blocks_for(length) - len(table.blocks)
        missing_windowed = 0
        if self.layout.window:
            self._expire(table, min(self.layout.blocks_behind_window(start), len(table.windowed)))
            missing_windowed = self.layout.blocks_for(end) - len(table.windowed)
        if missing <= 0 and missing_windowed <= 0:
            return True
        if missing > self.pool.free or missing_windowed > self.windowed_pool.free:
            return False
        table.blocks.extend(self.pool.allocate() for _ in range(missing))
        table.windowed.extend(self.windowed_pool.allocate() for _ in range(missing_windowed))
        return True

    def publish(self, table: BlockTable, hashes: Sequence[bytes], count: int) -> None:
        """Offer the first `count` blocks, which are full and computed, to other sequences."""
        for index in range(table.published, count):
            self.pool.publish(table.blocks[index], hashes[index])
            if self.layout.window:
                self.windowed_pool.publish(table.windowed[index], hashes[index])
        table.published = count

    def release(self, table: BlockTable) -> None:
        # The last blocks are evicted first, since they are of no use without those before them.
        self.pool.release(reversed(table.blocks))
        self.windowed_pool.release(reversed(table.windowed[table.expired :]))

    def _expired_after(self, blocks: int) -> int:
        return self.layout.blocks_behind_window(blocks * self.layout.block_size)

    def _expire(self, table: BlockTable, count: int) -> None:
        while table.expired < count:
            self.windowed_pool.release([table.windowed[table.expired]])
            table.windowed[table.expired] = NO_BLOCK
            table.expired += 1
