//! Finds a response body's data and its end.

use bytes::{Buf, Bytes, BytesMut};

use super::Malformed;

const MAX_LINE_BYTES: usize = 8 * 1024;
const MAX_TRAILERS: u8 = 64;

/// What comes next on the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decoder {
    Length(u64),
    UntilClose,
    ChunkSize,
    ChunkData(u64),
    ChunkEnd,
    /// With the number that may still come.
    Trailers(u8),
}

pub(super) enum Step {
    Data(Bytes),
    End,
    NeedMore,
}

impl Decoder {
    pub const DONE: Self = Self::Length(0);

    pub(super) fn step(&mut self, received: &mut BytesMut) -> Result<Step, Malformed> {
        loop {
            match self {
                Self::Length(0) => return Ok(Step::End),
                Self::ChunkData(0) => *self = Self::ChunkEnd,
                _ if received.is_empty() => return Ok(Step::NeedMore),
                Self::UntilClose => return Ok(Step::Data(received.split().freeze())),
                Self::Length(left) | Self::ChunkData(left) => {
                    let count = received.len().min(usize::try_from(*left).unwrap_or(usize::MAX));
                    *left -= count as u64;
                    return Ok(Step::Data(received.split_to(count).freeze()));
                }
                Self::ChunkSize | Self::ChunkEnd | Self::Trailers(_) => {
                    let Some(end) = received.iter().take(MAX_LINE_BYTES).position(|byte| *byte == b'\n')
                    else {
                        let too_long = "a chunk's size or a trailer is over 8 KiB";
                        return (received.len() < MAX_LINE_BYTES).then_some(Step::NeedMore).ok_or(too_long);
                    };
                    *self = self.after_line(&received[..=end]).ok_or("its chunks are broken")?;
                    received.advance(end + 1);
                }
            }
        }
    }

    fn after_line(self, line: &[u8]) -> Option<Self> {
        match (self, line) {
            (Self::ChunkEnd, b"\r\n") => Some(Self::ChunkSize),
            (Self::Trailers(_), b"\r\n") => Some(Self::DONE),
            (Self::Trailers(left), [.., b'\r', b'\n']) => left.checked_sub(1).map(Self::Trailers),
            (Self::ChunkSize, [first, ..]) if first.is_ascii_hexdigit() => {
                match httparse::parse_chunk_size(line) {
                    Ok(httparse::Status::Complete((_, 0))) => Some(Self::Trailers(MAX_TRAILERS)),
                    Ok(httparse::Status::Complete((_, size))) => Some(Self::ChunkData(size)),
                    _ => None,
                }
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The body and what was left over, if it ended.
    fn decode(wire: &[u8], piece_size: usize) -> Result<Option<(Vec<u8>, usize)>, Malformed> {
        let (mut decoder, mut received, mut body) = (Decoder::ChunkSize, BytesMut::new(), Vec::new());
        let mut pieces = wire.chunks(piece_size);
        loop {
            match decoder.step(&mut received)? {
                Step::Data(data) => body.extend_from_slice(&data),
                Step::End => return Ok(Some((body, received.len() + pieces.flatten().count()))),
                Step::NeedMore => match pieces.next() {
                    Some(piece) => received.extend_from_slice(piece),
                    None => return Ok(None),
                },
            }
        }
    }

    #[test]
    fn chunks_decode_alike_however_they_arrive() {
        let wire = b"3;ext=1\r\na\r\n\r\nA\r\n0123456789\r\n0\r\nTrailer: x\r\n\r\nXY";
        for size in 1..=wire.len() {
            assert_eq!(decode(wire, size).unwrap(), Some((b"a\r\n0123456789".to_vec(), 2)));
        }
        assert_eq!(decode(b"1\r\na\r\n0\r\n", 4).unwrap(), None);
    }

    #[test]
    fn broken_chunks_are_refused() {
        let endless = "1".repeat(MAX_LINE_BYTES);
        assert!(decode(format!("0\r\n{}", "A: b\r\n".repeat(65)).as_bytes(), 64).is_err());
        for wire in ["\r\n", "x\r\n", "1\na\r\n", "1\r\nab\r\n", "fffffffffffffffff\r\n", "0\r\n\n", &endless]
        {
            assert!(decode(wire.as_bytes(), 64).is_err(), "{wire:.20}");
        }
    }
}
