//! Finds the end of the PROXY protocol header that may precede a request. A probe's header says nothing of use, so its
//! contents are skipped. The format is in <https://www.haproxy.org/download/1.8/doc/proxy-protocol.txt>.

const V1_SIGNATURE: &[u8] = b"PROXY ";
/// With the closing CRLF.
const V1_MAX_LENGTH: usize = 107;
const V2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
/// The signature, a byte for version and command, one for the address family, and two for the length of the rest.
const V2_FIXED_LENGTH: usize = 16;
const V2_LOCAL: u8 = 0x20;
const V2_PROXY: u8 = 0x21;

/// The connection begins like a PROXY header, and goes on like none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidHeader {
    /// A version 1 header has no end.
    #[error("a PROXY header of version 1 is longer than {V1_MAX_LENGTH} bytes")]
    TooLong,
    /// The byte after the version 2 signature.
    #[error("a PROXY header has the unknown version and command {0:#04x}")]
    UnknownCommand(u8),
}

/// The length of the header at the start of a connection: 0 if there is none, and `None` if `received` is too short to
/// tell or ends within the header.
pub fn length(received: &[u8]) -> Result<Option<usize>, InvalidHeader> {
    if received.starts_with(V1_SIGNATURE) {
        v1_length(received)
    } else if received.starts_with(V2_SIGNATURE) {
        v2_length(received)
    } else if V1_SIGNATURE.starts_with(received) || V2_SIGNATURE.starts_with(received) {
        Ok(None)
    } else {
        Ok(Some(0))
    }
}

fn v1_length(received: &[u8]) -> Result<Option<usize>, InvalidHeader> {
    let line = &received[..received.len().min(V1_MAX_LENGTH)];
    match line.windows(2).position(|pair| pair == b"\r\n") {
        Some(position) => Ok(Some(position + 2)),
        None if line.len() == V1_MAX_LENGTH => Err(InvalidHeader::TooLong),
        None => Ok(None),
    }
}

fn v2_length(received: &[u8]) -> Result<Option<usize>, InvalidHeader> {
    let Some(&[.., command, _family, high, low]) = received.first_chunk::<V2_FIXED_LENGTH>() else { return Ok(None) };
    if command != V2_LOCAL && command != V2_PROXY {
        return Err(InvalidHeader::UnknownCommand(command));
    }
    let length = V2_FIXED_LENGTH + usize::from(u16::from_be_bytes([high, low]));
    Ok((length <= received.len()).then_some(length))
}
