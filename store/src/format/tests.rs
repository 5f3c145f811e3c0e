//! These bytes are on users' disks. If a test here fails, the format has changed.

use apogee_common::{LogPosition, QueueId, QueueKey, QueueOffset, Timestamp, TopicId, codec};

use super::*;
use crate::Bounds;

const QUEUE: QueueKey = QueueKey { topic: TopicId(1), queue: QueueId(2) };

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn a_frame_header_is_pinned_and_valid_only_at_its_position() {
    let header = FrameHeader {
        version: 1,
        flags: flag::LAST,
        length: 56,
        log_id: 0xAB,
        epoch: 3,
        commit: LogPosition(4),
        synced_to: LogPosition(5),
        previous_crc: 6,
        body_crc: 7,
    };
    let mut bytes = [0; FrameHeader::BYTES];
    let crc = header.encode(LogPosition(100), &mut bytes);
    let expected = "41504f47 3f1d20c2 0100 0100 38000000 ab00000000000000 0300000000000000 0400000000000000 \
                    0500000000000000 06000000 07000000";
    assert_eq!(hex(&bytes), expected.replace(' ', ""));
    assert_eq!(FrameHeader::decode(LogPosition(100), &bytes), Some((header, crc)));
    assert_eq!(FrameHeader::decode(LogPosition(101), &bytes), None);
}

#[test]
fn a_message_envelope_is_pinned_and_valid_only_at_its_position() {
    let place = Some(Place { queue: QUEUE, offset: QueueOffset(3), count: 1, time: Timestamp(4) });
    let mut bytes = [b'x'; Envelope::MESSAGE_BYTES + 2];
    Envelope { kind: kind::MESSAGE, place, hold: None, payload_crc: crc32fast::hash(b"xx") }.encode(
        LogPosition(56),
        2,
        &mut bytes,
    );
    let expected = "6689ead2 32000000 0f18e1f8 0100 3000 01000000 02000000 0300000000000000 0400000000000000 \
                    01000000 00000000 7878";
    assert_eq!(hex(&bytes), expected.replace(' ', ""));
    let record = Record::at(LogPosition(56), &bytes).unwrap();
    assert!(record.is_intact() && record.place() == place);
    assert!(!Record::at(LogPosition(57), &bytes).unwrap().is_intact());
}

#[test]
fn control_records_are_pinned() {
    let bounds =
        Bounds { first: QueueOffset(3), next: QueueOffset(4), began: Timestamp(5), last: Timestamp(300) };
    for (record, expected) in [
        (Control::Epoch { epoch: 7, feature_level: 1 }, "000701"),
        (Control::Queues(vec![(QUEUE, bounds)]), "01010102030405fb2c01"),
        (Control::QueueStarts(vec![(QUEUE, QueueOffset(9))]), "0201010209"),
        (Control::Trim { before: LogPosition(1 << 20) }, "03fc00001000"),
        (Control::DropQueues(TopicId(8)), "0408"),
    ] {
        assert_eq!(hex(&codec::encode(&record)), expected);
    }
}

#[test]
fn a_held_envelope_is_pinned() {
    let place = Some(Place { queue: QUEUE, offset: QueueOffset(3), count: 1, time: Timestamp(4) });
    let rank = Rank { due: 6, first: LogPosition(7) };
    let hold = Some(Hold { shelf: Shelf::new(Purpose::Pending, 5), rank, since: Timestamp(8) });
    let mut bytes = [0; Envelope::HELD_BYTES];
    Envelope { kind: kind::HELD, place, hold, payload_crc: 0 }.encode(LogPosition(56), 0, &mut bytes);
    let expected = "50000000 00000000 0600 5000 01000000 02000000 0300000000000000 0400000000000000 01000000 \
                    00000000 0500000000000003 0600000000000000 0700000000000000 0800000000000000";
    assert_eq!(hex(&bytes[4..]), expected.replace(' ', ""));
    let record = Record::at(LogPosition(56), &bytes).unwrap();
    assert!(record.is_intact() && record.hold() == hold);
}

#[test]
fn fates_are_pinned() {
    use Outcome::*;
    let settles = Some(Ticket { shelf: Shelf(3), segment: LogPosition(4), number: 5, size: 6 });
    let (first, at, next) = (LogPosition(1), Timestamp(2), Some(LogPosition(7)));
    let fate = Fate { first, outcome: SentBack(TopicId(9)), at, settles, next };
    assert_eq!(hex(&codec::encode(&fate)), "01 0809 02 0103040506 0107".replace(' ', ""));
    let outcomes = [Carried, Checked, Rechecked, Committed, RolledBack, Contested, Fired, Recalled];
    assert_eq!(hex(&codec::encode(&outcomes)), "0001020304050607");
    assert_eq!(hex(&codec::encode(&[Redriven, Discarded, Expired, Superseded])), "090a0b0c");
}

#[test]
fn the_hash_of_a_text_and_the_flags_of_a_skip_are_pinned() {
    assert_eq!(text_hash(b"123456789"), 0xCBF4_3926);
    assert_eq!([1 << 40, 1 << 43, u64::MAX].map(flag::skipping), [0x0002, 0x0302, 0x0F02]);
    assert_eq!([0x0001, 0x0003, 0x0303].map(flag::skipped), [0, 1 << 40, 1 << 43]);
}
