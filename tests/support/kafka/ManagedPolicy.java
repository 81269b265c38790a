import java.util.List;
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses what managed services do. A topic's name says which: a cap in MiB, and whether it may be tuned. */
public class ManagedPolicy implements CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        Map<String, String> settings = request.configs();
        long cap = request.topic().startsWith("cap1") ? 1 : request.topic().startsWith("cap8") ? 8 : 1024;
        if (Long.parseLong(settings.getOrDefault("max.message.bytes", "0")) > cap << 20) {
            throw new PolicyViolationException("max.message.bytes is too high");
        }
        for (String name : List.of("segment.bytes", "segment.ms", "delete.retention.ms")) {
            if (request.topic().contains("untuned") && settings.containsKey(name)) {
                throw new PolicyViolationException(name + " cannot be set");
            }
        }
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
