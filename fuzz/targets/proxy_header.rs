//! However a connection's bytes are cut into reads, its PROXY header ends at the same place.
#![no_main]

use azure_ccm_health_probe_proxy::proxy_header::length;

const STARTS: [&[u8]; 3] = [b"", b"PROXY ", b"\r\n\r\n\0\r\nQUIT\n"];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for stream in STARTS.map(|start| [start, bytes].concat()) {
        let whole = length(&stream);
        assert!(whole.ok().flatten().is_none_or(|length| length <= stream.len()));
        for end in 0..stream.len() {
            let partial = length(&stream[..end]);
            assert!(partial == Ok(None) || partial == whole);
        }
    }
});
