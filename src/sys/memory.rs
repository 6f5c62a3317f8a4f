//! Tuning glibc's allocator. With any other, these do nothing.

/// From now on, each large block has a mapping of its own, which goes when the block is freed.
pub fn map_large_blocks() {
    // SAFETY: the call takes numbers only. Setting the threshold also keeps glibc from raising it.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}

/// Releases the free pages between small blocks.
pub fn trim() {
    // SAFETY: the call takes a number only, and locks each arena as it works on it.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Takes every free block of the heap for good, so that what is allocated afterwards lies close together.
///
/// After a fork, each page that either side writes to is copied. Blocks from all over the heap would each cost a page.
pub fn fill_holes() {
    // SAFETY: `sbrk(0)` changes nothing. The blocks are never read, written or freed.
    #[cfg(target_env = "gnu")]
    unsafe {
        let end = libc::sbrk(0);
        // The allocator has a list of free blocks for each small size.
        let small = (24..=1032).rev().step_by(16);
        for size in [64 << 10, 16 << 10, 4 << 10].into_iter().chain(small) {
            // Another allocator may never get there.
            let mut blocks = (0..(16 << 20) / size).map(|_| std::hint::black_box(libc::malloc(size)));
            let _ = blocks.find(|block| *block >= end);
        }
    }
}
