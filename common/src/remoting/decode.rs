//! Turns a peer's bytes into a [`Header`]. Nothing here trusts a length or can panic.

use super::{Encoding, Envelope, Header, Language, MAX_FRAME_BYTES, MAX_HEADER_BYTES};
use crate::cursor::{Cursor, Malformed};

/// The whole length of the frame that `bytes` begins with, once its first eight bytes are there.
pub fn frame_length(bytes: &[u8]) -> Result<Option<usize>, Malformed> {
    let Some(length) = bytes.first_chunk() else { return Ok(None) };
    let length = u32::from_be_bytes(*length) as usize + 4;
    if !(8..=MAX_FRAME_BYTES).contains(&length) {
        return Err(Malformed(format!("a frame of {length} bytes is outside 8 to {MAX_FRAME_BYTES}")));
    }
    let Some(&[encoding, a, b, c]) = bytes[4..].first_chunk() else { return Ok(None) };
    let header_length = u32::from_be_bytes([0, a, b, c]) as usize;
    if encoding > 1 {
        return Err(Malformed(format!("the header encoding {encoding} is unknown")));
    }
    let room = MAX_HEADER_BYTES.min(length - 8);
    if header_length > room {
        return Err(Malformed(format!(
            "a header of {header_length} bytes exceeds the {room} it has room for"
        )));
    }
    Ok(Some(length))
}

impl Header {
    /// Replaces this header with that of `frame`, and returns the frame's body.
    pub fn decode<'a>(&mut self, frame: &'a [u8]) -> Result<&'a [u8], Malformed> {
        self.envelope = Envelope::default();
        self.remark.clear();
        self.text.clear();
        self.spans.clear();
        let mut at = Cursor { rest: frame, what: "the frame" };
        let (_length, mark) = (at.u32()?, at.u32()?);
        let header = at.take(mark as usize & 0xFF_FFFF)?;
        if mark >> 24 == 0 {
            self.decode_json(header)?
        } else {
            self.decode_binary(header)?
        }
        Ok(at.rest)
    }

    fn decode_binary(&mut self, bytes: &[u8]) -> Result<(), Malformed> {
        let mut at = Cursor { rest: bytes, what: "the binary header" };
        self.envelope = Envelope {
            code: (at.u16()? as i16).into(),
            language: Language(at.u8()?),
            version: (at.u16()? as i16).into(),
            opaque: at.i32()?,
            flag: at.i32()?,
            encoding: Encoding::Binary,
        };
        self.remark.push_str(&String::from_utf8_lossy(at.long_bytes()?));
        at.rest = at.long_bytes()?;
        while !at.rest.is_empty() {
            self.push(&String::from_utf8_lossy(at.short_bytes()?), String::from_utf8_lossy(at.long_bytes()?));
        }
        Ok(())
    }

    fn decode_json(&mut self, bytes: &[u8]) -> Result<(), Malformed> {
        // Upstream too replaces what is not UTF-8, which C++ clients can send in a property.
        let text = str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Into::into);
        super::scan::read(&text, self).ok_or_else(|| Malformed("the JSON header is malformed".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remoting::Command;

    fn json_frame(header: &str) -> Vec<u8> {
        let lengths = [header.len() as u32 + 4, header.len() as u32].map(u32::to_be_bytes);
        [lengths.as_flattened(), header.as_bytes()].concat()
    }

    #[test]
    fn fields_of_any_scalar_type_read_as_text() {
        let json = r#"{"extFields":{"queueId":-1,"batch":"1","unit":false,"bname":"","x":null,"p":"a\u0001b"},
                       "language":"CPP","code":10,"opaque":7,"more":[{}],"remark":null}"#;
        let mut header = Header::default();
        header.decode(&json_frame(json)).unwrap();
        assert_eq!((header.envelope.code, header.envelope.opaque), (10, 7));
        assert_eq!(header.envelope.language.name(), "CPP");
        assert_eq!(header.required("queueId"), Ok(-1));
        assert!(header.is_true("batch") && !header.is_true("unit"));
        assert_eq!((header.get("bname"), header.get("x"), header.get("p")), (None, None, Some("a\u{1}b")));
    }

    #[test]
    fn both_encodings_read_back_and_no_corruption_of_them_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        for encoding in [Encoding::Json, Encoding::Binary] {
            let mut command = Command::request(310).field("b", "订单\"\\\u{1}").field("e", 3).body("body");
            command.header.envelope.encoding = encoding;
            command.header.remark = "why".into();
            let mut frame = Vec::new();
            command.encode(&mut frame);

            let mut header = Header::default();
            assert_eq!(frame_length(&frame), Ok(Some(frame.len())));
            assert_eq!(header.decode(&frame), Ok(&b"body"[..]));
            assert_eq!((header.envelope, header.remark.as_str()), (command.header.envelope, "why"));
            assert!(header.fields().eq(command.header.fields()));

            for _ in 0..5000 {
                let mut bad = frame.clone();
                bad[random.usize(..frame.len())] = random.u8(..);
                let _ = frame_length(&bad);
                if header.decode(&bad[..random.usize(frame.len() - 8..=frame.len())]).is_ok() {
                    assert!(header.fields().count() <= 3);
                }
            }
        }
    }

    #[test]
    fn impossible_lengths_are_refused_before_their_bytes_arrive() {
        assert!(frame_length(b"GET / HTTP/1.1").is_err());
        assert!(frame_length(&[0, 0, 0, 3]).is_err());
        assert!(frame_length(&[0, 0, 0, 9, 0, 0, 0, 6]).is_err());
        assert!(frame_length(&[0, 0, 0, 9, 2, 0, 0, 5]).is_err());
    }
}
