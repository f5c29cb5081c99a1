//! Lets the caller count, and refuse, what is about to be written.

use std::io::{self, Seek, SeekFrom, Write};

/// Is given the bytes and the number of new files. Its error ends the work.
pub type Meter<'a> = &'a (dyn Fn(u64, u64) -> io::Result<()> + Sync);

pub struct Metered<'a, W>(pub W, pub Meter<'a>);

impl<W: Write> Write for Metered<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.1)(bytes.len() as u64, 0)?;
        self.0.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl<W: Seek> Seek for Metered<'_, W> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.0.seek(position)
    }
}
