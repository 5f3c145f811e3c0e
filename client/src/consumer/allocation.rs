//! Which queues are whose. Each member works this out alone, so the rule must be that of the Java client's
//! default, `AllocateMessageQueueAveragely`, or a mixed group would read some queues twice and others never.

/// The run of sorted `queues` that falls to `me`. The first members by id take one more when it is uneven.
pub(super) fn share<'a, Q>(queues: &'a [Q], members: &[String], me: &str) -> &'a [Q] {
    if !members.iter().any(|member| member == me) {
        return &[];
    }
    // Java orders text by UTF-16 units.
    let rank = members.iter().filter(|member| member.encode_utf16().lt(me.encode_utf16())).count();
    let (each, extra) = (queues.len() / members.len(), queues.len() % members.len());
    &queues[rank * each + rank.min(extra)..][..each + usize::from(rank < extra)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_members_by_id_take_the_extra_queues() {
        let members = ["carol", "alice", "bob"].map(String::from);
        let shares = |queues| ["alice", "bob", "carol", "stranger"].map(|me| share(queues, &members, me));
        assert_eq!(shares(&[0, 1, 2, 3, 4, 5, 6, 7]), [&[0, 1, 2][..], &[3, 4, 5], &[6, 7], &[]]);
        assert_eq!(shares(&[0, 1]), [&[0][..], &[1], &[], &[]]);
    }

    #[test]
    fn every_queue_has_exactly_one_reader() {
        for (queue_count, member_count) in
            (0..20).flat_map(|queues| (1..10).map(move |members| (queues, members)))
        {
            let queues: Vec<u32> = (0..queue_count).collect();
            let members: Vec<String> = (0..member_count).map(|member: u32| member.to_string()).collect();
            let shares: Vec<_> = members.iter().map(|me| share(&queues, &members, me)).collect();
            assert_eq!(shares.concat(), queues);
        }
    }
}
