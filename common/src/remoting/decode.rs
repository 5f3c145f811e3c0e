//! Turns a peer's bytes into a [`Header`]. Nothing here trusts a length or can panic.

use std::fmt::{self, Write};

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, Visitor};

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
        self.ends.clear();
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
            self.text.push_str(&String::from_utf8_lossy(at.short_bytes()?));
            let key_end = self.text.len();
            self.text.push_str(&String::from_utf8_lossy(at.long_bytes()?));
            self.ends.push((key_end, self.text.len()));
        }
        Ok(())
    }

    fn decode_json(&mut self, bytes: &[u8]) -> Result<(), Malformed> {
        // Upstream too replaces what is not UTF-8, which C++ clients can send in a property.
        let text = str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Into::into);
        let mut json = serde_json::Deserializer::from_str(&text);
        (json.deserialize_map(Members(self)).and_then(|()| json.end()))
            .map_err(|error| Malformed(format!("the JSON header is malformed: {error}")))
    }
}

#[derive(serde::Deserialize)]
#[serde(field_identifier, rename_all = "camelCase")]
enum Member {
    Code,
    Language,
    Version,
    Opaque,
    Flag,
    Remark,
    ExtFields,
    #[serde(other)]
    Unknown,
}

struct Members<'a>(&'a mut Header);

impl<'de> Visitor<'de> for Members<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Self(header) = self;
        let mut code = None;
        while let Some(member) = map.next_key()? {
            match member {
                Member::Code => code = Some(map.next_value()?),
                Member::Version => header.envelope.version = map.next_value()?,
                Member::Opaque => header.envelope.opaque = map.next_value()?,
                Member::Flag => header.envelope.flag = map.next_value()?,
                Member::Remark => map.next_value_seed(Text(&mut header.remark))?,
                Member::ExtFields => map.next_value_seed(Fields(header))?,
                Member::Language => {
                    let start = header.text.len();
                    map.next_value_seed(Text(&mut header.text))?;
                    header.envelope.language = Language::from_name(&header.text[start..]);
                    header.text.truncate(start);
                }
                Member::Unknown => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        header.envelope.code = code.ok_or_else(|| Error::missing_field("code"))?;
        Ok(())
    }
}

struct Fields<'a>(&'a mut Header);

impl<'de> DeserializeSeed<'de> for Fields<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Fields<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of fields")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Header { text, ends, .. } = self.0;
        while map.next_key_seed(Text(text))?.is_some() {
            let key_end = text.len();
            map.next_value_seed(Text(text))?;
            ends.push((key_end, text.len()));
        }
        Ok(())
    }
}

/// Appends any JSON scalar as text: C++ clients send some fields as numbers.
struct Text<'a>(&'a mut String);

impl Text<'_> {
    fn push<E: Error>(self, value: impl fmt::Display) -> Result<(), E> {
        write!(self.0, "{value}").map_err(E::custom)
    }
}

impl<'de> DeserializeSeed<'de> for Text<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl Visitor<'_> for Text<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string, a number or a boolean")
    }

    fn visit_str<E>(self, value: &str) -> Result<(), E> {
        self.0.push_str(value);
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.push(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.push(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.push(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.push(value)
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
