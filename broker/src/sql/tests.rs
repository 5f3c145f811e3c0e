use apogee_common::properties;

use super::Condition;
use super::parse::MAX_DEPTH;

const PROPERTIES: [(&str, &str); 11] = [
    ("TAGS", "paid"),
    ("n", "5"),
    ("ten", "10"),
    ("price", "9.5"),
    ("big", "9007199254740993"),
    ("region", "eu-west"),
    ("quote", "it's \\"),
    ("vip", "True"),
    ("user", "ann"),
    ("$a_1", "x"),
    ("city", "Zürich"),
];

fn holds(expression: &str) -> bool {
    let mut encoded = Vec::new();
    PROPERTIES.iter().for_each(|(name, value)| properties::push(&mut encoded, name, value));
    Condition::parse(expression).unwrap_or_else(|error| panic!("{expression}: {error}")).holds_for(&encoded)
}

/// An unknown condition is one that holds neither as it is nor negated.
#[track_caller]
fn assert_all(expected: Option<bool>, expressions: &[&str]) {
    for expression in expressions {
        let both = (holds(expression), holds(&format!("NOT ({expression})")));
        assert_eq!(both, (expected == Some(true), expected == Some(false)), "{expression}");
    }
}

fn refusal(expression: &str) -> String {
    Condition::parse(expression).expect_err(expression).to_string()
}

#[test]
fn a_property_is_a_number_beside_a_number_and_text_beside_text() {
    assert_all(
        Some(true),
        &["n = 5", "5 = n", "n = 5.0", "n = 5L", "n = '5'", "n <> '05'", "n < ten", "n>-1"],
    );
    assert_all(
        Some(true),
        &["n >= 5", "n <= 5", "n<+6", "price > 9", "price < 1e1", "price > .5", "n > 0.0"],
    );
    assert_all(Some(true), &["big > 9007199254740992", "n BETWEEN 5 AND ten", "n NOT BETWEEN -3 AND 4"]);
    assert_all(
        Some(false),
        &["n > 5", "n < 5", "n<-1", "n <> 5", "n = ten", "n BETWEEN 6 AND 7", "TAGS = 'Paid'"],
    );
    assert_all(None, &["region > 1", "region = 1", "region <> 1", "region < n"]);
}

#[test]
fn only_the_text_true_is_true() {
    assert_all(
        Some(true),
        &["vip = TRUE", "true = vip", "region = FALSE", "n <> TRUE", "(n > 1) = TRUE", "TRUE"],
    );
    assert_all(Some(false), &["vip = FALSE", "FALSE"]);
}

#[test]
fn text_is_matched_whole_from_a_list_or_in_part() {
    assert_all(Some(true), &["TAGS IN ('sent', 'paid')", "TAGS NOT IN ('sent')", r"quote = 'it''s \'"]);
    assert_all(Some(true), &["region CONTAINS '-w'", "region STARTSWITH 'eu'", "region ENDSWITH 'west'"]);
    assert_all(
        Some(true),
        &["region NOT STARTSWITH 'west'", "region NOT ENDSWITH 'eu'", "city CONTAINS 'ü'"],
    );
    assert_all(Some(false), &["region NOT CONTAINS 'eu'", "region CONTAINS ''", "region NOT CONTAINS ''"]);
}

#[test]
fn a_missing_property_is_unknown_but_where_rocketmq_says_otherwise() {
    assert_all(
        None,
        &["x = 1", "x <> 'a'", "x > 1", "1 > x", "x IN ('a')", "x NOT IN ('a')", "x = TRUE", "NULL"],
    );
    assert_all(None, &["x BETWEEN 1 AND 2", "x = 1 OR n = 1", "x = 1 AND n = 5", "tags = 'paid'"]);
    assert_all(Some(true), &["x IS NULL", "n IS NOT NULL", "x = 1 OR n = 5", "x = y", "'a' <> x"]);
    assert_all(Some(false), &["x = 1 AND n = 1", "x CONTAINS 'a'", "x NOT CONTAINS 'a'", "n = x"]);
}

#[test]
fn not_binds_before_and_and_that_before_or() {
    assert_all(
        Some(true),
        &["n = 5 OR n = 1 AND n = 2", "NOT n = 1 AND n = 5", "NOT NOT n = 5", "(n) = (5)"],
    );
    assert_all(Some(false), &["(n = 5 OR n = 1) AND n = 2", "NOT n = 5 AND n = 1", "NOT x IS NULL"]);
}

#[test]
fn keywords_take_any_case_and_other_sql_words_are_properties() {
    assert_all(Some(true), &["user = 'ann' aNd interval is null And select IS NULL", "$a_1 = 'x'"]);
    assert_all(Some(true), &["n = 5 -- five\r\n\tAND /* ten */ ten = 10"]);
}

#[test]
fn a_mistake_is_refused_with_its_place() {
    for (expression, expected) in [
        ("a > 1 ADN b = 2", "line 1, column 7: expected AND, OR or the end, found `ADN`"),
        ("a = 1 AND\n  b LIKE 'x%'", "line 2, column 5: expected =, <>"),
        ("(a LIKE 'x%')", "STARTSWITH or ENDSWITH, found `LIKE`"),
        ("a NOT LIKE 'x%'", "column 7: expected BETWEEN, IN"),
        ("", "column 1: expected a property, a number or text in single quotes, found the end"),
        ("a = 1 OR", "column 9: expected a property"),
        ("vip", "column 4: expected =, <>"),
        ("vip AND a = 1", "column 5: expected =, <>"),
        ("a = \"x\"", "column 5: expected a property, a number or text in single quotes, found `\"x\"`"),
        ("a = 'x", "column 5: unterminated string"),
        ("(a = 1", "column 7: expected AND, OR or `)`"),
        ("a = 1)", "column 6: expected AND, OR or the end"),
        ("a + 1 > 2", "column 3"),
        ("a.b = 1", "column 2"),
        ("1 < a < 3", "column 7"),
        ("a > '1'", "column 5: only numbers and properties have an order"),
        ("a = NULL", "column 5: nothing equals NULL"),
        ("a IS TRUE", "column 6: expected NULL"),
        ("a IN (1, 2)", "column 7: expected text in single quotes"),
        ("1 IN ('a')", "column 1: expected the name of a property"),
        ("a BETWEEN 2 AND 1", "column 11: the lower bound"),
        ("-a < 1", "column 1: only a number"),
        ("a = 9223372036854775808", "fits in 64 bits"),
        ("a = 1e999", "fits in 64 bits"),
        ("a = 1 \u{1b}", "found `\\u{1b}`"),
    ] {
        assert!(refusal(expression).contains(expected), "{expression}: {}", refusal(expression));
    }
}

#[test]
fn no_expression_overflows_the_stack() {
    let nested =
        |open: &str, close: &str, depth| format!("{}n = 5{}", open.repeat(depth), close.repeat(depth));
    let check = move || {
        for chain in [" OR ", " AND "].map(|word| ["n = 4"; 20_000].join(word)) {
            assert!(!holds(&chain));
            assert!(refusal(&format!("{chain} ADN")).contains("`ADN`"));
        }
        for (open, close) in [("(", ")"), ("NOT ", ""), ("+ ", ""), ("FALSE OR TRUE AND (", ") <> FALSE")] {
            assert!(holds(&nested(open, close, MAX_DEPTH)));
            assert!(refusal(&nested(open, close, 20_000)).contains("nested more than 100 deep"));
        }
    };
    // Half of what a worker has.
    std::thread::Builder::new().stack_size(1 << 20).spawn(check).unwrap().join().unwrap();
}

#[test]
fn any_jumble_of_tokens_is_read_or_refused() {
    let pieces: Vec<_> =
        "n|x|5|1.|e|-|+|(|)|'|'a'|\"|`|,|=|<|>|!| NOT | AND | OR | IN | IS |NULL| BETWEEN |--|/*|$|@|.|_|é|\0|\n| "
            .split('|')
            .collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut read = 0;
    for _ in 0..50_000 {
        let expression: String =
            (0..random.usize(1..8)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        match Condition::parse(&expression) {
            Ok(condition) => read += usize::from(condition.holds_for(b"n\x015")),
            Err(error) => assert!(error.to_string().contains("column"), "{expression:?}: {error}"),
        }
    }
    assert!(read > 0);
}
