//! Reads a JSON header where it lies, noting where each field is and copying only strings with escapes.
//!
//! Every send has such a header, and with serde_json reading it took a quarter of a send's CPU time. That
//! library still passes over whatever nested value we do not know, and tests hold this scanner to it.

use std::ops::Range;

use serde::de::IgnoredAny;

use super::{Header, Language};

/// `None` if it is malformed. `header.text` begins as a copy of `json`, and spans point into it.
pub(super) fn read(json: &str, header: &mut Header) -> Option<()> {
    header.text.push_str(json);
    let mut scanner = Scanner { json, at: 0, header };
    let mut code = None;
    scanner.object(|scanner, key| {
        match &scanner.header.text[key] {
            "code" => code = Some(scanner.number()?),
            "version" => scanner.header.envelope.version = scanner.number()?,
            "opaque" => scanner.header.envelope.opaque = scanner.number()?,
            "flag" => scanner.header.envelope.flag = scanner.number()?,
            "language" => {
                let name = scanner.value()?;
                scanner.header.envelope.language = Language::from_name(&scanner.header.text[name]);
            }
            "remark" => {
                let remark = scanner.value()?;
                scanner.header.remark.push_str(&scanner.header.text[remark]);
            }
            "extFields" => match scanner.peek()? {
                b'{' => scanner.object(|scanner, key| {
                    scanner.value().map(|value| scanner.header.spans.push((key, value)))
                })?,
                _ => scanner.value().filter(Range::is_empty).map(drop)?,
            },
            _ => _ = scanner.value()?,
        }
        Some(())
    })?;
    scanner.header.envelope.code = code?;
    scanner.peek().is_none().then_some(())
}

struct Scanner<'a> {
    json: &'a str,
    at: usize,
    header: &'a mut Header,
}

impl Scanner<'_> {
    /// The next byte that is not white space.
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.json.as_bytes().get(self.at)? {
                b' ' | b'\t' | b'\n' | b'\r' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    fn take(&mut self, wanted: u8) -> Option<()> {
        (self.peek()? == wanted).then(|| self.at += 1)
    }

    /// Calls `member` with each key, for it to read the value.
    fn object(&mut self, mut member: impl FnMut(&mut Self, Range<usize>) -> Option<()>) -> Option<()> {
        self.take(b'{')?;
        while self.take(b'}').is_none() {
            let key = self.string()?;
            self.take(b':')?;
            member(self, key)?;
            if self.take(b',').is_none() {
                return self.take(b'}');
            }
        }
        Some(())
    }

    fn number(&mut self) -> Option<i32> {
        let digits = self.value()?;
        self.header.text[digits].parse().ok()
    }

    /// Any value as text, since C++ clients send some fields as numbers. Null is empty.
    fn value(&mut self) -> Option<Range<usize>> {
        let (first, start) = (self.peek()?, self.at);
        let rest = &self.json.as_bytes()[start..];
        self.at += match first {
            b'"' => return self.string(),
            b'{' | b'[' => {
                let mut values = serde_json::Deserializer::from_slice(rest).into_iter::<IgnoredAny>();
                values.next()?.ok().map(|_| values.byte_offset())?
            }
            _ => rest
                .iter()
                .position(|byte| !byte.is_ascii_alphanumeric() && !b"+-.".contains(byte))
                .filter(|end| *end > 0)?,
        };
        Some(if &self.json[start..self.at] == "null" { start..start } else { start..self.at })
    }

    #[inline]
    fn string(&mut self) -> Option<Range<usize>> {
        self.take(b'"')?;
        let plain = self.plain_run()?;
        if self.json.as_bytes()[plain.end] == b'"' { Some(plain) } else { self.unescape(plain) }
    }

    /// Moves past the next quote or backslash, and returns what came before it.
    #[inline]
    fn plain_run(&mut self) -> Option<Range<usize>> {
        const ONES: u64 = u64::MAX / 255;
        let zero_bytes = |word: u64| word.wrapping_sub(ONES) & !word & ONES << 7;
        let (bytes, start) = (self.json.as_bytes(), self.at);
        // Eight bytes at a time: most strings end within one step, where memchr would still be setting up.
        while let Some(word) = bytes[self.at..].first_chunk().copied().map(u64::from_le_bytes) {
            let found =
                zero_bytes(word ^ (ONES * u64::from(b'"'))) | zero_bytes(word ^ (ONES * u64::from(b'\\')));
            self.at += found.trailing_zeros() as usize / 8;
            if found != 0 {
                break;
            }
        }
        self.at += 1 + bytes[self.at..].iter().position(|byte| matches!(byte, b'"' | b'\\'))?;
        Some(start..self.at - 1)
    }

    /// Writes the string that begins with `plain` to the end of the header's text.
    fn unescape(&mut self, mut plain: Range<usize>) -> Option<Range<usize>> {
        let start = self.header.text.len();
        loop {
            self.header.text.push_str(&self.json[plain.clone()]);
            if self.json.as_bytes()[plain.end] == b'"' {
                return Some(start..self.header.text.len());
            }
            self.at += 1;
            let escaped = match *self.json.as_bytes().get(self.at - 1)? {
                b'u' => self.code_point()?,
                b'b' => '\u{8}',
                b'f' => '\u{C}',
                b'n' => '\n',
                b'r' => '\r',
                b't' => '\t',
                itself @ (b'"' | b'\\' | b'/') => itself.into(),
                _ => return None,
            };
            self.header.text.push(escaped);
            plain = self.plain_run()?;
        }
    }

    /// What follows `\u`. Half a surrogate pair becomes U+FFFD.
    fn code_point(&mut self) -> Option<char> {
        let unit_at = |at: usize| {
            let digits = self.json.as_bytes().get(at..at + 4)?;
            digits.iter().try_fold(0, |unit, digit| Some(unit << 4 | char::from(*digit).to_digit(16)? as u16))
        };
        let first = unit_at(self.at)?;
        self.at += 4;
        if let Some(whole) = char::from_u32(first.into()) {
            return Some(whole);
        }
        let second = unit_at(self.at + 2).filter(|_| self.json[self.at..].starts_with("\\u"));
        let pair = char::decode_utf16([first, second.unwrap_or(0)]).next()?;
        Some(pair.inspect(|_| self.at += 6).unwrap_or(char::REPLACEMENT_CHARACTER))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_reads_every_string_that_serde_json_reads_and_reads_it_the_same() {
        let pieces = [
            "a", "order-42", "é", "订单", "😀", "\"", "\\", "\\\"", "\\\\", "\\/", "\\n", "\\b", "\\u0001",
            "\\u", "\\ud83d", "\\uDE00", "00e9", " ", "}",
        ];
        let (mut random, mut valid) = (fastrand::Rng::with_seed(2), 0);
        for _ in 0..20_000 {
            let [key, value]: [String; 2] = std::array::from_fn(|_| {
                (0..random.usize(..6)).map(|_| random.choice(pieces).unwrap()).collect()
            });
            let fields = format!(r#"{{ "{key}" : "{value}" }}"#);
            let mut header = Header::default();
            let outcome = read(&format!(r#"{{"extFields":{fields},"code":1}}"#), &mut header);
            if let Ok(expected) = serde_json::from_str::<BTreeMap<String, String>>(&fields) {
                assert!(
                    outcome.is_some() && header.fields().eq(expected.iter().map(|(k, v)| (&**k, &**v))),
                    "{fields}"
                );
                valid += 1;
            }
        }
        assert!(valid > 2000);
    }

    #[test]
    fn a_header_that_is_cut_short_or_has_no_code_is_malformed() {
        let json = r#"{"code":10,"extFields":{"a":"\ud83d\ude00","b":-1.5e3},"x":[{"y":null}]}"#;
        assert!(read(json, &mut Header::default()).is_some());
        for bad in (0..json.len()).map(|length| &json[..length]).chain([
            "{}",
            r#"{"code":1}x"#,
            r#"{"code":1,"extFields":[]}"#,
        ]) {
            assert!(read(bad, &mut Header::default()).is_none(), "{bad}");
        }
    }
}
