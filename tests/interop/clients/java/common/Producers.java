package interop;

import com.alibaba.fastjson.JSONObject;
import java.util.HashMap;
import java.util.Map;

/** The producer that tests share, and those that they start for themselves. */
final class Producers<P> {
    /** A started producer, and what stops it. */
    record Running<P>(P producer, AutoCloseable stopper) {
    }

    /** Starts a producer whose transactions the checker answers for. */
    interface Starter<P> {
        Running<P> start(JSONObject request, Checker checker) throws Exception;
    }

    private final Map<String, Running<P>> running = new HashMap<>();
    private final Map<String, Checker> checkers = new HashMap<>();
    private final P shared;

    Producers(Driver driver, String sharedGroup, Starter<P> starter) throws Exception {
        shared = starter.start(new JSONObject().fluentPut("group", sharedGroup), new Checker())
            .producer();
        driver.command("start_producer", request -> {
            checkers.put(id(request), new Checker());
            running.put(id(request), starter.start(request, checkers.get(id(request))));
        });
        driver.command("stop_producer", request -> running.remove(id(request)).stopper().close());
        driver.command("answer_checks",
            request -> checkers.get(id(request)).answer(request.getString("outcome")));
        driver.query("checks", request -> checkers.get(id(request)).checks());
    }

    P shared() {
        return shared;
    }

    /** The one that the request names, or else the shared one. */
    P of(JSONObject request) {
        return id(request) == null ? shared : running.get(id(request)).producer();
    }

    private static String id(JSONObject request) {
        return request.getString("producer");
    }
}
