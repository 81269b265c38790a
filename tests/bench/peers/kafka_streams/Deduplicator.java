import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.List;
import java.util.Properties;
import java.util.UUID;
import org.apache.kafka.clients.producer.ProducerConfig;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/** The plain job on Kafka Streams. Arguments: broker, input topic, group (also the outputs' prefix), state directory. */
public class Deduplicator implements Processor<String, byte[], String, byte[]> {
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final String SEEN = "seen";

    private ProcessorContext<String, byte[]> context;
    private KeyValueStore<String, String> seen;

    @Override
    public void init(ProcessorContext<String, byte[]> context) {
        this.context = context;
        this.seen = context.getStateStore(SEEN);
    }

    @Override
    public void process(Record<String, byte[]> record) {
        try {
            JsonNode message = JSON.readTree(record.value());
            String method = message.path("method").asText();
            if (method.equals("rawResponseItem/completed")) {
                deduplicate(record, (ObjectNode) message.get("params").get("item"));
            } else if (method.startsWith("item/")) {
                emit("activity", record, record.value());
            }
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    private void deduplicate(Record<String, byte[]> record, ObjectNode item) throws IOException {
        String providerId = item.get("id").asText();
        String key = record.key() + "/" + item.get("type").asText() + "/" + providerId;
        if (seen.get(key) != null) {
            return;
        }
        String publicId = UUID.randomUUID().toString();
        seen.put(key, publicId);
        JsonNode added = JSON.createObjectNode().put("item_id", publicId).set("item", item.put("id", publicId));
        JsonNode mapping = JSON.createObjectNode().put("public_id", publicId).put("provider_id", providerId);
        emit("items", record, JSON.writeValueAsBytes(added));
        emit("identities", record, JSON.writeValueAsBytes(mapping));
    }

    private void emit(String output, Record<String, byte[]> cause, byte[] value) {
        context.forward(new Record<>(cause.key(), value, cause.timestamp()), output);
    }

    public static void main(String[] arguments) {
        String broker = arguments[0], raw = arguments[1], group = arguments[2], stateDirectory = arguments[3];

        var store = Stores.keyValueStoreBuilder(Stores.persistentKeyValueStore(SEEN), Serdes.String(), Serdes.String());
        Topology topology = new Topology()
            .addSource("raw", raw)
            .addProcessor("deduplicate", Deduplicator::new, "raw")
            .addStateStore(store, "deduplicate");
        for (String output : List.of("items", "identities", "activity")) {
            topology.addSink(output, group + "." + output, "deduplicate");
        }

        Properties settings = new Properties();
        settings.put(StreamsConfig.BOOTSTRAP_SERVERS_CONFIG, broker);
        settings.put(StreamsConfig.APPLICATION_ID_CONFIG, group);
        settings.put(StreamsConfig.STATE_DIR_CONFIG, stateDirectory);
        settings.put(StreamsConfig.PROCESSING_GUARANTEE_CONFIG, StreamsConfig.EXACTLY_ONCE_V2);
        settings.put(StreamsConfig.COMMIT_INTERVAL_MS_CONFIG, 100);
        settings.put(StreamsConfig.DEFAULT_KEY_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);
        settings.put(StreamsConfig.DEFAULT_VALUE_SERDE_CLASS_CONFIG, Serdes.ByteArraySerde.class);
        settings.put(StreamsConfig.producerPrefix(ProducerConfig.COMPRESSION_TYPE_CONFIG), "lz4");
        settings.put(StreamsConfig.producerPrefix(ProducerConfig.BATCH_SIZE_CONFIG), 256 * 1024);
        new KafkaStreams(topology, settings).start();
    }
}
